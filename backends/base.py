"""What a backend provides. It moves words and runs kernels, and knows nothing about sampling."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Matrix
from ..errors import DeviceError
from ..libraries import Library
from ..result import Fields, Output

_MOST_COMPILERS = 16


@dataclass(frozen=True)
class DeviceInfo:
    """One line of `devices()`."""

    backend: str
    index: int
    name: str
    kind: str  # discrete, integrated, virtual, software, other or cpu
    driver: str
    reason: str | None = None  # why it cannot run, and what to do about that

    @property
    def available(self) -> bool:
        return self.reason is None

    @property
    def label(self) -> str:
        """What to pass as `backend`."""
        return f"{self.backend}:{self.index}"


class Device:
    """The process's one handle for a device."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.backend, self.name, self.label = info.backend, info.name, info.label
        self.forked = False

    def abandon(self) -> None:
        """Called in a forked child, which must not touch its parent's driver state."""
        self.forked = True

    def fork_error(self) -> DeviceError:
        return DeviceError(
            f"{self.label} was opened before this process forked; start processes with the 'spawn' method"
        )

    def __repr__(self) -> str:
        return f"<gpusample device {self.label}: {self.name}>"


class Limits(NamedTuple):
    workgroup: int
    shared_bytes: int
    groups: int  # per axis
    buffer_bytes: int


SMALLEST_LIMITS = Limits(workgroup=256, shared_bytes=16 << 10, groups=65_535, buffer_bytes=128 << 20)


class Kernel(NamedTuple):
    """A template and its specialisation constants."""

    name: str
    workgroup_size: int
    capacity: int = 1024  # ranks that fit in shared memory
    dtype: int = 3  # the index in FLOAT_TYPES, or 3 for any
    full: int = 0
    race: int = 0
    absent: int = 0  # options that none of its launches has, and whose code is left out
    resident_groups: int = 1  # how many should fit on one multiprocessor, which bounds CUDA's registers


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    scalars: tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """Words on the device, freed when the last reference goes. `handle` is what a program binds."""

    handle: Any
    words: int
    owner: Any = None
    host_words: int = 0


# Takes a handle for each name in `arguments.BUFFERS`; None where the call has none.
Program = Callable[[list[Any]], None]


class Delivery(ABC):
    """Where one call's results go. `bind` and `collect` are called for each piece of rows."""

    __slots__ = ()
    reusable = False  # it can serve the next call too, if that has the same fields

    @abstractmethod
    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        """Handles for the results, their mirror on the host, and these rows' expansion."""

    @abstractmethod
    def collect(self, first_row: int, rows: int) -> None: ...

    @abstractmethod
    def output(self) -> Output: ...


class CopiedDelivery(Delivery):
    """The call waits, and its results are copies on the host."""

    __slots__ = ("_expanded", "_fields", "_library", "_piece", "_queue", "_results", "reusable")

    def __init__(self, queue: Queue, fields: Fields, library: Library, width: int) -> None:
        self._queue, self._fields, self._library, self.reusable = queue, fields, library, not width
        self._results = queue.landing("results", fields.words)
        self._expanded = np.empty((fields.rows, width), np.float32) if width else None

    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        if self._expanded is None:
            return self._results.handle, None, None
        self._piece = self._queue.landing("expanded", rows * self._expanded.shape[1])
        return self._results.handle, None, self._piece.handle

    def collect(self, first_row: int, rows: int) -> None:
        if self._expanded is not None:
            part = self._expanded[first_row : first_row + rows]
            part[...] = self._queue.landed(self._piece, part.size).view(np.float32).reshape(part.shape)

    def output(self) -> Output:
        words = self._queue.landed(self._results, self._fields.words)
        return Output(self._fields, self._library, words, self._expanded)


class Queue(ABC):
    """One sampler's work on a device, in order. One thread uses it at a time."""

    capturing = False  # the current call is being recorded into a graph

    @abstractmethod
    def begin(self, inputs: dict[str, Matrix]) -> None:
        """Orders what follows after the inputs' producers. Inputs on other devices move to the host."""

    def end(self) -> None:  # noqa: B027
        """Orders the inputs' next writers after the work since `begin`."""

    @abstractmethod
    def resume(self, library: Library) -> bool:
        """`begin`, for one input that needs no move. False if the call is being captured."""

    @abstractmethod
    def address(self, matrix: Matrix, element: int) -> tuple[Any, int]:
        """A handle for a matrix on this device, and where its given element lies in that buffer."""

    @abstractmethod
    def allocate(self, words: int) -> Buffer: ...

    @abstractmethod
    def allocate_stage(self, words: int) -> Buffer:
        """A buffer for `stage`."""

    @abstractmethod
    def stage(self, buffer: Buffer, array: Any) -> Any:
        """Sends a host array ahead of the next program, and returns the handle to bind."""

    @abstractmethod
    def movable(self, buffer: Buffer) -> Any:
        """A handle through which recorded graphs, too, will find this buffer instead of the last one."""

    @abstractmethod
    def write(self, buffer: Buffer, start: int, words: Any) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, start: int, count: int) -> Any: ...

    @abstractmethod
    def copy(
        self, target: Buffer, target_start: int, source: Buffer, source_start: int, count: int
    ) -> None: ...

    @abstractmethod
    def load(self, launches: list[Launch]) -> Program: ...

    @abstractmethod
    def deliver(self, fields: Fields, library: Library, width: int) -> Delivery:
        """Room for a call's results, and for expanded rows if `width` is not 0."""

    @abstractmethod
    def landing(self, name: str, words: int) -> Buffer:
        """Memory for results on their way to the host. Later calls get it again by its name."""

    @abstractmethod
    def landed(self, landing: Buffer, count: int) -> Any:
        """A copy of its first words, as int32."""

    @abstractmethod
    def forget(self) -> None:
        """Drops caches and transfer memory, and with them every hold on discarded buffers."""

    @abstractmethod
    def host_bytes(self) -> int: ...

    def fenced(self) -> AbstractContextManager[Any]:
        """Keeps what is done inside apart from graphs that the application replays on other streams."""
        return nullcontext()


class Gpu(Device, ABC):
    limits: Limits
    multiprocessors = 0  # unknown
    overlaps_launches = False  # a kernel may start while the one before it runs

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._compiled: dict[Kernel, Any] = {}

    @abstractmethod
    def queue(self) -> Queue: ...

    def compile(self, kernels: list[Kernel]) -> None:
        """Compiles ahead what `Queue.load` would otherwise compile on first use."""
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._compiled]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS)) as pool:
                for kernel, built in zip(missing, pool.map(self._build, missing), strict=True):
                    self._compiled.setdefault(kernel, built)  # another thread's may be in use already

    @abstractmethod
    def _build(self, kernel: Kernel) -> Any:
        """Runs in several threads at once."""
