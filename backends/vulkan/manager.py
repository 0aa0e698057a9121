"""What the two runtimes share, and the little that each must provide."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

from ...errors import DeviceError
from ..base import Gpu
from ..kernels import Kernel, Launch, in_uniform_flow, signature, spirv
from .constants import frozen
from .pipeline_cache import CachedPipeline
from .probe import PhysicalDevice
from .promises import Promises, Subgroups
from .spares import Spares
from .spirv import with_mode

# The words that every kernel may write to the host, as templates/dialects/glsl lays them out.
LOOPS_WERE_CUT, ALWAYS_ONE, NEXT_IS_DEMANDED = range(3)


class Dispatch(NamedTuple):
    launch: Launch
    tensors: list[Any]  # for the kernel's buffers; None where unused


class Source(NamedTuple):
    """All that a pipeline is made from."""

    module: bytes
    bindings: int
    scalars: int
    subgroups: Subgroups


class Command(NamedTuple):
    """A dispatch, as Vulkan takes it."""

    waits: bool  # for all before it
    pipeline: Any
    tensors: list[Any]
    grid: tuple[int, int, int]
    scalars: tuple[int, ...]


class Manager(ABC):
    """An open device. A tensor is its buffer of words; `data()` has them, if the host can reach it.

    A runtime raises RuntimeError, which `failure` explains.
    """

    runtime: str  # as GPUSAMPLE_VULKAN names it
    has_barriers = True

    def __init__(self, device: Gpu, physical: PhysicalDevice, promises: Promises) -> None:
        self.device, self._physical, self._promises = device, physical, promises
        self.is_software = physical.kind == "software"
        self.shares_memory = physical.kind in ("integrated", "software")
        self.lock = threading.RLock()  # a Vulkan queue takes one submission at a time
        self.submitted: list[Dispatch] | None = None  # while a benchmark listens
        self.spares = Spares()
        self._placeholder, self._report = self.tensor(4, "storage"), self.tensor(4, "host")
        self.report = memoryview(self._report.data()).cast("B").cast("I")
        self.report[ALWAYS_ONE] = 1

    @abstractmethod
    def _allocate(self, words: int, kind: str) -> Any:
        """In "storage" memory, "host" memory, or "mapped": device memory that the host can write."""

    @abstractmethod
    def _compile(self, source: Source, cached: bytes) -> tuple[Any, bytes]:
        """A pipeline, and its VkPipelineCache's data. Other threads run meanwhile."""

    @abstractmethod
    def record(self, parts: list[list[Dispatch]], wanted: Iterable[int]) -> Callable[[], object]:
        """Returns what submits each part in turn, if it is then `wanted`, and waits for it.

        No Python may run from the first submission to the end of the last, so that Ctrl-C cannot leave some
        rows drawn and others not.
        """

    def check_alive(self) -> None:  # noqa: B027
        """Raises if the application has destroyed the device."""

    def tensor(self, words: int, kind: str) -> Any:
        """Of the kind "mapped" there may be none: without resizable BAR a GPU has little such memory."""
        if (spare := self.spares.take(kind, words)) is not None:
            return spare
        try:
            return self._allocate(words, kind)
        except (RuntimeError, MemoryError) as error:
            if kind == "mapped":
                return None
            raise self.failure(error) from error

    def failure(self, error: Exception) -> DeviceError:
        said = str(error).replace("_", "").lower()  # Kompute's ErrorDeviceLost is VK_ERROR_DEVICE_LOST
        if isinstance(error, MemoryError) or "outof" in said:
            remedy = "it is out of memory: free some, or set memory_limit, and call again"
        elif "toomanyobjects" in said:
            remedy = "its driver allows no more blocks of memory: close some samplers, and call again"
        elif "devicelost" in said:
            remedy = "the device is lost: restart the process, and restore the sequences from snapshots"
        elif "another manager" in said:
            remedy = "make tensors with get_device('vulkan').manager"
        else:
            remedy = "`gpusample check` tests the driver"
        return DeviceError(f"{self.device.label} ({self.device.name}) failed: {error}; {remedy}")

    def pipeline(self, kernel: Kernel) -> Any:
        source, physical = self.source(kernel), self._physical
        origin = repr((physical.compiler, physical.driver, source[1:])).encode() + source.module
        file = CachedPipeline(f"{physical.name} {kernel!r}", origin)
        cached = file.read()
        pipeline, compiled = self._compile(source, cached)
        if compiled and not cached:
            file.write(compiled)
        return pipeline

    def source(self, kernel: Kernel) -> Source:
        takes = signature(kernel.name)
        if not self._promises.lets_subgroups_branch(self._physical, kernel.workgroup_size):
            kernel = in_uniform_flow(kernel)
        constants = kernel.workgroup_size, kernel.capacity, int(self.is_software)
        return Source(
            reduce(with_mode, self._promises.modes, frozen(spirv(kernel), constants)),
            bindings=sum(name not in takes.optional for name in takes.buffers) + 1,
            scalars=len(takes.scalars) or 1,
            subgroups=self._promises.subgroups(kernel.workgroup_size),
        )

    def _commands(self, parts: list[list[Dispatch]]) -> list[list[Command]]:
        self.device.compile([dispatch.launch.kernel for part in parts for dispatch in part])
        return [list(map(self._command, part)) for part in parts]

    def _command(self, dispatch: Dispatch) -> Command:
        launch = dispatch.launch
        waits = not launch.beside or self.is_software  # there, nothing is gained by running together
        pipeline = self.device.compiled(launch.kernel)
        return Command(waits, pipeline, self._bindings(dispatch), launch.grid, launch.scalars)

    def _bindings(self, dispatch: Dispatch) -> list[Any]:
        takes = signature(dispatch.launch.kernel.name)
        bound = (
            each
            for name, each in zip(takes.buffers, dispatch.tensors, strict=True)
            if name not in takes.optional
        )
        return [*(self._placeholder if tensor is None else tensor for tensor in bound), self._report]
