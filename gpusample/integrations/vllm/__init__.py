"""gpusample as vLLM's sampler: `vllm serve --worker-cls gpusample.integrations.vllm.Worker`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .support import check_version

if TYPE_CHECKING:
    from .admission import RequestCheck
    from .worker import Worker

__all__ = ["RequestCheck", "Worker"]

_MODULES = {"RequestCheck": ".admission", "Worker": ".worker"}


def __getattr__(name: str) -> Any:
    """Late, so that another vLLM is refused before an import fails, and the API server loads no worker."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_version(import_module("vllm").__version__)
    return getattr(import_module(_MODULES[name], __name__), name)
