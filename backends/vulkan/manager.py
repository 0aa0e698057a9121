"""A device's `kp.Manager`: its tensors, its pipelines' recordings, and its failures."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from ...errors import DeviceError
from ..base import Gpu
from ..kernels import Kernel, Launch, signature, spirv
from .constants import frozen
from .probe import PhysicalDevice
from .spares import Spares
from .spirv import with_float_controls

# The words that every kernel may write to the host, as templates/dialects/glsl lays them out.
LOOPS_WERE_CUT, ALWAYS_ONE, NEXT_IS_DEMANDED = range(3)


class Dispatch(NamedTuple):
    launch: Launch
    tensors: list[Any]  # for the kernel's buffers; None where unused


class Manager:
    def __init__(self, device: Gpu, physical: PhysicalDevice, kp: Any, adopted: Any) -> None:
        self.device, self.kp = device, kp
        self.is_stock = not hasattr(kp, "OpDispatchOn")
        self.is_software = physical.kind == "software"
        self.shares_memory = physical.kind in ("integrated", "software")
        # An adopted manager may not have enabled the extension.
        self._float_controls = physical.float_controls and adopted is None
        extensions = ["VK_KHR_shader_float_controls"] * self._float_controls
        self.handle = adopted or kp.Manager(device.info.index, [physical.queue_family], extensions)
        self.lock = threading.RLock()  # a Vulkan queue takes one submission at a time
        self.submitted: list[Dispatch] | None = None  # while a benchmark listens
        self.spares = Spares()
        self._placeholder, self._report = self.tensor(4, "storage"), self.tensor(4, "host")
        self.report = memoryview(self._report.data()).cast("B").cast("I")
        self.report[ALWAYS_ONE] = 1

    def check_alive(self) -> None:
        if not self._placeholder.size():  # mapped memory went with it
            raise DeviceError(
                f"the kp.Manager of {self.device.label} was destroyed, and every sequence with it"
            )

    def tensor(self, words: int, kind: str) -> Any:
        """Of the kind "mapped" there may be none: without resizable BAR a GPU has little such memory."""
        if (spare := self.spares.take(kind, words)) is not None:
            return spare
        if kind == "mapped":
            return self._mapped_tensor(words)
        try:
            return self.handle.tensor_t(np.zeros(words, np.uint32), getattr(self.kp.TensorTypes, kind))
        except (RuntimeError, MemoryError) as error:
            raise self.failure(error) from error

    def _mapped_tensor(self, words: int) -> Any:
        """Device memory that the host can write, or None."""
        if self.is_stock:
            return None
        try:
            return self.kp.mapped_device_tensor(self.handle, words)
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
        return DeviceError(f"{self.device.label} ({self.device.name}) failed: {error}; {remedy}")

    def pipeline(self, kernel: Kernel) -> Any:
        """Our Kompute lets other threads run while the driver compiles."""
        takes = signature(kernel.name)
        launch = Launch.of(kernel, (1, 1, 1), dict.fromkeys(takes.buffers, 0), {})
        return self._algorithm(Dispatch(launch, [None] * len(takes.buffers)))

    def record(self, dispatches: list[Dispatch]) -> list[Any]:
        """Sequences to run in turn."""
        kp = self.kp
        if self.is_stock:
            return self._record_for_stock(dispatches)
        self.device.compile([dispatch.launch.kernel for dispatch in dispatches])
        self.handle.clear()
        sequence = self.handle.sequence()
        for dispatch in dispatches:
            launch = dispatch.launch
            if not launch.beside or self.is_software:  # there, nothing is gained by running together
                sequence.record(kp.OpMemoryBarrier(False))
            pipeline = self.device.compiled(launch.kernel)
            sequence.record(kp.OpDispatchOn(pipeline, self._bindings(dispatch), launch.grid, launch.scalars))
        return [sequence.record(kp.OpMemoryBarrier(True))]

    def _record_for_stock(self, dispatches: list[Dispatch]) -> list[Any]:
        """Its only barriers are the end of a submission and, towards the host, a tensor's copy back."""
        kp, sequences = self.kp, []
        read_back: dict[Any, None] = {}
        for dispatch in dispatches:
            sequences.append(self.handle.sequence().record(kp.OpAlgoDispatch(self._algorithm(dispatch))))
            takes = signature(dispatch.launch.kernel.name)
            for name, tensor in zip(takes.buffers, dispatch.tensors, strict=True):
                if (
                    name in takes.writes
                    and tensor is not None
                    and tensor.tensor_type() == kp.TensorTypes.device
                ):
                    read_back[tensor] = None
        if read_back:
            sequences[-1].record(kp.OpTensorSyncLocal(list(read_back)))
        return sequences

    def _bindings(self, dispatch: Dispatch) -> list[Any]:
        takes = signature(dispatch.launch.kernel.name)
        bound = (
            each
            for name, each in zip(takes.buffers, dispatch.tensors, strict=True)
            if name not in takes.optional
        )
        return [*(self._placeholder if tensor is None else tensor for tensor in bound), self._report]

    def _algorithm(self, dispatch: Dispatch) -> Any:
        launch, kernel = dispatch.launch, dispatch.launch.kernel
        constants = np.array([kernel.workgroup_size, kernel.capacity, self.is_software], np.uint32)
        module = frozen(spirv(kernel), constants.tolist())
        module = with_float_controls(module) if self._float_controls else module
        scalars = np.array(launch.scalars, np.uint32)
        return self.handle.algorithm(self._bindings(dispatch), module, launch.grid, constants, scalars)
