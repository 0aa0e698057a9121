"""A Vulkan device, through Kompute. Both our build of `kp` and the stock one work."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import checks, codegen
from ..arguments import BUFFERS, Scalars
from ..arrays import ITEM_BYTES
from ..errors import BackendUnavailableError, DeviceError, ParameterError
from ..libraries import Kompute, TensorView
from .base import SMALLEST_LIMITS, DeviceInfo, Gpu, Kernel, Limits
from .spirv import with_float_controls
from .vulkan_probe import PhysicalDevice, probe
from .vulkan_queue import VulkanQueue
from .vulkan_recording import Dispatch, Recording

_BINDINGS = sum(not buffer.optional for buffer in BUFFERS) + 1  # and the report of cut loops
_LARGEST_TENSOR = 1 << 31  # Kompute counts bytes in 32 bits


def list_devices() -> list[DeviceInfo]:
    return [DeviceInfo("vulkan", found.index, found.name, found.kind, found.driver) for found in probe()]


def open_device(info: DeviceInfo, manager: Any = None) -> VulkanDevice:
    physical = probe()[info.index]
    if lack := _lack(physical):
        raise BackendUnavailableError(
            f"{info.label} ({info.name}) lacks {lack}; update its driver, or use another"
        )
    try:
        import kp
    except ImportError as error:
        raise BackendUnavailableError(
            f"Kompute cannot be imported ({error}); run `gpusample setup vulkan`"
        ) from error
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
        f"{_BINDINGS} storage buffers in a shader": physical.max_storage_buffers >= _BINDINGS,
    }
    for name, least, limit in zip(Limits._fields, SMALLEST_LIMITS, _limits(physical), strict=True):
        needs[f"a limit of {least} for {name} (it has {limit})"] = limit >= least
    return next((need for need, met in needs.items() if not met), None)


class VulkanDevice(Gpu):
    def __init__(self, info: DeviceInfo, physical: PhysicalDevice, kp: Any, manager: Any) -> None:
        super().__init__(info)
        self.limits = _limits(physical)
        self.kp = kp
        self.is_stock = not hasattr(kp, "OpDispatchOn")
        self.counts_loops = physical.kind == "software"
        self.shares_memory = physical.kind in ("integrated", "software")
        # An adopted manager may not have enabled the extension.
        self._float_controls = physical.float_controls and manager is None
        extensions = ["VK_KHR_shader_float_controls"] * self._float_controls
        self.manager = manager or kp.Manager(info.index, [physical.queue_family], extensions)
        self.lock = threading.RLock()  # a Vulkan queue takes one submission at a time
        self.library = Kompute(self)
        self.collecting: Recording | None = None
        self.placeholder = self.tensor(4, "storage")
        self._loop_report = self.tensor(4, "host")
        self._queues: weakref.WeakSet[VulkanQueue] = weakref.WeakSet()

    def view(self, tensor: Any, shape: tuple[int, ...], dtype: Any) -> TensorView:
        """A `kp.Tensor` of this device's manager, as a contiguous array that a sampler reads in place.

        `dtype` is what the bytes hold, whatever the tensor's own type, which must be 32 bits wide.
        """
        if not isinstance(tensor, self.kp.Tensor) or not tensor.size():
            raise ParameterError("tensor", "tensor must be a kp.Tensor that has not been destroyed")
        name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
        name = checks.choice("dtype", name, tuple(ITEM_BYTES))
        shape = tuple(checks.integer("shape", size, 0) for size in np.atleast_1d(shape).tolist())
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
        return TensorView(self.library, tensor, shape, name)

    def queue(self) -> VulkanQueue:
        queue = VulkanQueue(self)
        self._queues.add(queue)
        return queue

    def compile(self, kernels: list[Kernel]) -> None:
        try:
            with self.lock:
                super().compile(kernels)
        except RuntimeError as error:
            raise self.failure(error) from error

    def abandon(self) -> None:
        """Destroying anything would wait for driver threads that the child does not have, so all leaks."""
        super().abandon()
        for holder in (self, *self._queues):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(holder))))
        # NVIDIA's driver crashes in its own exit handler. This one runs first, and ends the process.
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)

    def tensor(self, words: int, kind: str) -> Any:
        try:
            return self.manager.tensor_t(np.zeros(words, np.uint32), getattr(self.kp.TensorTypes, kind))
        except (RuntimeError, MemoryError) as error:
            raise self.failure(error) from error

    def mapped_tensor(self, words: int) -> Any:
        """Device memory that the host can write, or None. Without resizable BAR a GPU has little of it."""
        if self.is_stock:
            return None
        try:
            return self.kp.mapped_device_tensor(self.manager, words)
        except RuntimeError:
            return None

    def failure(self, error: Exception) -> DeviceError:
        if isinstance(error, MemoryError) or "OutOf" in str(error):
            remedy = "it is out of memory: free some, or set memory_limit, and call again"
        elif "DeviceLost" in str(error):
            remedy = "the device is lost: restart the process, and restore the sequences from snapshots"
        elif "another manager" in str(error):
            remedy = "make tensors with get_device('vulkan').manager"
        else:
            remedy = "`gpusample check` tests the driver"
        return DeviceError(f"{self.label} ({self.name}) failed: {error}; {remedy}")

    def check_loops(self) -> None:
        report = self._loop_report.data()
        if report[0]:
            report[0] = 0
            raise DeviceError(
                f"{self.name} ends loops after 65,535 iterations, and this call needs more. "
                "Close its sequences, and use the cpu backend or a GPU"
            )

    @contextmanager
    def recording(self) -> Iterator[Recording]:
        """For benchmarks: steps inside are not run but collected, to be submitted as one."""
        self.collecting = Recording(self)
        try:
            yield self.collecting
        finally:
            self.collecting = None

    def record(self, dispatches: list[Dispatch], read_back: list[Any]) -> list[Any]:
        """Sequences to run in turn."""
        kp, sequences = self.kp, []
        if self.is_stock:  # it has no barrier between dispatches, but for the end of a submission
            for launch, tensors in dispatches:
                algorithm = self._algorithm(
                    launch.kernel, self._bindings(tensors), launch.grid, launch.scalars
                )
                sequences.append(self.manager.sequence().record(kp.OpAlgoDispatch(algorithm)))
            if read_back:
                sequences[-1].record(kp.OpTensorSyncLocal(read_back))
            return sequences
        self.compile([dispatch.launch.kernel for dispatch in dispatches])
        self.manager.clear()
        sequence = self.manager.sequence()
        for (kernel, grid, scalars), tensors in dispatches:
            sequence.record(kp.OpMemoryBarrier(False))
            sequence.record(kp.OpDispatchOn(self._compiled[kernel], self._bindings(tensors), grid, scalars))
        return [sequence.record(kp.OpMemoryBarrier(True))]

    def _bindings(self, tensors: list[Any]) -> list[Any]:
        return [*(self.placeholder if tensor is None else tensor for tensor in tensors), self._loop_report]

    def _algorithm(
        self, kernel: Kernel, tensors: list[Any], grid: tuple[int, ...], scalars: tuple[int, ...]
    ) -> Any:
        module = codegen.spirv(kernel.name)
        constants = np.array([*kernel[1:], self.counts_loops], np.uint32)
        module = with_float_controls(module) if self._float_controls else module
        return self.manager.algorithm(tensors, module, grid, constants, np.array(scalars, np.uint32))

    def _build(self, kernel: Kernel) -> Any:
        """Our Kompute lets other threads run while the driver compiles."""
        return self._algorithm(kernel, [self.placeholder] * _BINDINGS, (1, 1, 1), Scalars())
