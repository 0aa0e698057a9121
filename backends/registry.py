"""The GPU backends. Each is a folder whose `device` module has `list_devices` and `open_device`."""

import importlib
from typing import Any

GPU_BACKENDS = ("cuda", "vulkan")  # in order of preference


def backend_module(name: str) -> Any:
    """Imported at first use, as its vendor's library is."""
    return importlib.import_module(f"{__package__}.{name}.device")
