"""What a backend's queue provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..inputs.array_libraries import Library
from ..inputs.matrices import Matrix
from .kernels import Launch
from .results import Delivery, Output

SMALL_WRITE = 1 << 14
UNBOUND = 0  # in place of a handle


@dataclass(eq=False)
class Buffer:
    """Words on the device, freed when the last reference goes. `handle` is what a program binds."""

    handle: Any
    words: int
    owner: Any = None
    host_words: int = 0


# Takes the handles that its launches' slots refer to; UNBOUND where the call has none.
# Ctrl-C cannot part its launches.
Program = Callable[[list[Any]], None]


class Queue(ABC):
    """One sampler's work on a device, in order. One thread uses it at a time."""

    capturing = False  # the current call is being recorded into a graph

    @abstractmethod
    def begin(self, inputs: dict[str, Matrix]) -> bool:
        """Orders what follows after the inputs' producers, and says whether any input is on this device.

        Inputs on other devices move to the host.
        """

    def end(self) -> None:  # noqa: B027
        """Orders the inputs' next writers after the work since `begin`."""

    @abstractmethod
    def address(self, matrix: Matrix, element: int) -> tuple[Any, int]:
        """A handle for a matrix on this device, and where its given element lies in that buffer."""

    @abstractmethod
    def allocate(self, words: int) -> Buffer: ...

    def allocate_written(self, words: int) -> Buffer:
        """A buffer that `write` often changes."""
        return self.allocate(words)

    @abstractmethod
    def allocate_stage(self, words: int) -> Buffer:
        """A buffer for `stage`."""

    @abstractmethod
    def stage(self, buffer: Buffer, array: Any) -> Any:
        """Sends a host array ahead of the next program, and returns the handle to bind."""

    @abstractmethod
    def table(self, buffer: Buffer, words: list[int] | None = None) -> Any:
        """A handle for a kernel's table: these words, which may go through `buffer` as in `stage`.

        Without `words` it stands for whatever the buffer holds when the kernel runs.
        """

    @abstractmethod
    def movable(self, buffer: Buffer) -> Any:
        """A handle through which recorded graphs, too, will find this buffer instead of the last one."""

    @abstractmethod
    def write(self, buffer: Buffer, start: int, words: Any) -> None:
        """Where graphs exist, up to SMALL_WRITE words need no allocation."""

    @abstractmethod
    def read(self, buffer: Buffer, start: int, count: int) -> Any: ...

    @abstractmethod
    def copy(
        self, target: Buffer, target_start: int, source: Buffer, source_start: int, count: int
    ) -> None: ...

    @abstractmethod
    def load(self, launches: list[Launch]) -> Program: ...

    @abstractmethod
    def deliver(self, fields: Any, library: Library, width: int) -> Delivery:
        """Room for a call's results, and for expanded rows if `width` is not 0."""

    @abstractmethod
    def landing(self, name: str, words: int) -> Buffer:
        """Memory for results on their way to the host. Later calls get it again by its name."""

    @abstractmethod
    def landed(self, landing: Buffer, count: int) -> Any:
        """A copy of its first words, as int32."""

    @abstractmethod
    def trim(self) -> None:
        """Frees the memory kept for transfers, and any that the device keeps for the next sampler."""

    def close(self) -> None:
        self.trim()

    @abstractmethod
    def host_bytes(self) -> int: ...

    def fenced(self) -> AbstractContextManager[Any]:
        """Keeps what is done inside apart from graphs that the application replays on other streams."""
        return nullcontext()


class CopiedDelivery(Delivery):
    """The call waits, and its results are copies on the host."""

    __slots__ = ("_expanded", "_fields", "_library", "_piece", "_queue", "_results")

    def __init__(self, queue: Queue, fields: Any, library: Library, width: int) -> None:
        self._queue, self._fields, self._library = queue, fields, library
        self._results = queue.landing("results", fields.words)
        self._expanded = np.empty((fields.rows, width), np.int32) if width else None

    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        if self._expanded is None:
            return self._results.handle, UNBOUND, UNBOUND
        self._piece = self._queue.landing("expanded", rows * self._expanded.shape[1])
        return self._results.handle, UNBOUND, self._piece.handle

    def collect(self, first_row: int, rows: int) -> None:
        if self._expanded is not None:
            part = self._expanded[first_row : first_row + rows]
            part[...] = self._queue.landed(self._piece, part.size).reshape(part.shape)

    def output(self) -> Output:
        words = self._queue.landed(self._results, self._fields.words)
        return Output(self._fields, self._library, words, self._expanded)


def transfer_size(words: int, least: int, generous_up_to: int) -> int:
    """Memory for transfers grows by doubling, while it is small."""
    return min(1 << (max(words, least) - 1).bit_length(), max(words, generous_up_to))
