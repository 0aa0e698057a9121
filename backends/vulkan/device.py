"""A Vulkan device, on Kompute if that is installed, and otherwise on the direct runtime."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import BackendUnavailableError, DeviceError, ParameterError
from ...inputs import values
from ...inputs.array_libraries import Kompute, TensorView
from ...inputs.matrices import ITEM_BYTES
from ..base import SMALLEST_LIMITS, DeviceInfo, Gpu, Limits
from ..kernels import Kernel
from .direct.manager import DirectManager
from .kompute.manager import KomputeManager
from .manager import Manager
from .probe import PhysicalDevice, probe
from .queue import VulkanQueue
from .recording import Recording

MOST_BINDINGS = 10  # of any kernel
RUNTIMES = ("kompute", "direct")
_LARGEST_TENSOR = 1 << 31  # Kompute counts bytes in 32 bits


def _asked_runtime() -> str:
    asked = os.environ.get("GPUSAMPLE_VULKAN", "")
    if asked and asked not in RUNTIMES:
        raise ParameterError("GPUSAMPLE_VULKAN", f"GPUSAMPLE_VULKAN must be kompute or direct, not {asked!r}")
    return asked


def _kompute() -> Any:
    """The module, or None for the direct runtime."""
    asked = _asked_runtime()
    try:
        return None if asked == "direct" else importlib.import_module("kp")
    except ImportError as error:
        if not asked:
            return None
        raise BackendUnavailableError(
            f"Kompute cannot be imported ({error}); run `gpusample setup vulkan`, or unset GPUSAMPLE_VULKAN"
        ) from error


def _needs_kompute(what: str) -> BackendUnavailableError:
    remedy = "unset GPUSAMPLE_VULKAN" if _asked_runtime() == "direct" else "run `gpusample setup vulkan`"
    return BackendUnavailableError(f"{what} needs Kompute, and Vulkan is on the direct runtime; {remedy}")


def list_devices() -> list[DeviceInfo]:
    _asked_runtime()
    return [DeviceInfo("vulkan", found.index, found.name, found.kind, found.driver) for found in probe()]


def open_device(info: DeviceInfo, manager: Any = None) -> VulkanDevice:
    physical = probe()[info.index]
    if lack := _lack(physical):
        raise BackendUnavailableError(
            f"{info.label} ({info.name}) lacks {lack}; update its driver, or use another"
        )
    kp = _kompute()
    if kp is None and manager is not None:
        raise _needs_kompute("Adopting a kp.Manager")
    try:
        return VulkanDevice(info, physical, kp, manager)
    except (RuntimeError, DeviceError) as error:
        raise BackendUnavailableError(f"{info.label} ({info.name}) cannot be opened: {error}") from error


def _limits(physical: PhysicalDevice) -> Limits:
    largest = min(physical.max_buffer_bytes, _LARGEST_TENSOR)
    return Limits(physical.max_workgroup, physical.shared_bytes, min(physical.max_groups, 65_535), largest)


def _lack(physical: PhysicalDevice) -> str | None:
    needs = {
        "Vulkan 1.1": physical.api_version >= (1, 1),
        "subgroup shuffles": physical.subgroup_shuffles,
        "subgroups of 4 to 128 invocations": 4 <= physical.subgroup_size <= 128,
        f"{MOST_BINDINGS} storage buffers in a shader": physical.max_storage_buffers >= MOST_BINDINGS,
    }
    for name, least, limit in zip(Limits._fields, SMALLEST_LIMITS, _limits(physical), strict=True):
        needs[f"a limit of {least} for {name} (it has {limit})"] = limit >= least
    return next((need for need, met in needs.items() if not met), None)


class VulkanDevice(Gpu):
    launches_beside = True

    def __init__(self, info: DeviceInfo, physical: PhysicalDevice, kp: Any, manager: Any) -> None:
        super().__init__(info)
        self.limits = _limits(physical)
        self._manager: Manager = (
            KomputeManager(self, physical, kp, manager) if kp else DirectManager(self, physical)
        )
        self.info = dataclasses.replace(info, runtime=self._manager.runtime)
        self._library = Kompute(self)
        self._queues: weakref.WeakSet[VulkanQueue] = weakref.WeakSet()

    @property
    def manager(self) -> Any:
        """The `kp.Manager`."""
        return self._on_kompute("`manager`").handle

    def view(self, tensor: Any, shape: tuple[int, ...], dtype: Any) -> TensorView:
        """A `kp.Tensor` of this device's manager, as a contiguous array that a sampler reads in place.

        `dtype` is what the bytes hold, whatever the tensor's own type, which must be 32 bits wide.
        """
        if not isinstance(tensor, self._on_kompute("`view`").kp.Tensor) or not tensor.size():
            raise ParameterError("tensor", "tensor must be a kp.Tensor that has not been destroyed")
        name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
        name = values.choice("dtype", name, tuple(ITEM_BYTES))
        shape = tuple(values.integer("shape", size, 0) for size in np.atleast_1d(shape).tolist())
        held = 4 * tensor.size()
        if tensor.is_init():  # a storage tensor does not tell its type
            held = tensor.data().nbytes // 4 * 4
        if math.prod(shape) * ITEM_BYTES[name] > held:
            raise ParameterError(
                "shape", f"shape {list(shape)} of {name} does not fit in a tensor of {held} bytes"
            )
        if held > self.limits.buffer_bytes:
            raise ParameterError(
                "tensor", f"tensor has {held} bytes; this device binds {self.limits.buffer_bytes}"
            )
        return TensorView(self._library, tensor, shape, name)

    def queue(self) -> VulkanQueue:
        queue = VulkanQueue(self._manager)
        self._queues.add(queue)
        return queue

    def compile(self, kernels: list[Kernel]) -> None:
        try:
            with self._manager.lock:
                super().compile(kernels)
        except RuntimeError as error:
            raise self._manager.failure(error) from error

    def abandon(self) -> None:
        """Destroying anything would wait for driver threads that the child does not have, so all leaks."""
        super().abandon()
        for holder in (self, self._manager, *self._queues):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(holder))))
        # NVIDIA's driver crashes in its own exit handler. This one runs first, and ends the process.
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)

    def replayer(self, steps: Callable[[], object]) -> Callable[[], None]:
        """For benchmarks and tests: runs `steps`, and returns what repeats them in one submission."""
        submitted = self._manager.submitted = []
        try:
            steps()
        finally:
            self._manager.submitted = None
        always = [each._replace(launch=each.launch._replace(on_demand=False)) for each in submitted]
        return Recording(self._manager, always).run

    def _on_kompute(self, what: str) -> KomputeManager:
        if not isinstance(self._manager, KomputeManager):
            raise _needs_kompute(what)
        return self._manager

    def _build(self, kernel: Kernel) -> Any:
        return self._manager.pipeline(kernel)
