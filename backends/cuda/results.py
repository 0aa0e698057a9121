"""Results that stay on a CUDA device."""

from __future__ import annotations

import math
import platform
import sys
from typing import Any

import numpy as np

from ...errors import DeviceError
from ...inputs.array_libraries import NUMPY, CudaLibrary
from ..queue import UNBOUND
from ..results import Delivery, Output
from .context import Context
from .memory import PENDING, Mirror

_NOT_READY = 600
_PENDING_BYTES = np.int32(PENDING).tobytes()
_POLLS = 64  # between asking the driver, which lets other threads run and reports a failed kernel
# Windows' driver, which WSL uses too, may hold launches back until it is asked.
_FIRST_ASKED = 1 if sys.platform == "win32" or "microsoft" in platform.release().lower() else 0


def _is_pending(words: bytes) -> bool:
    at = words.find(_PENDING_BYTES)
    while at > 0 and at % 4:  # the ends of two words can look like one
        at = words.find(_PENDING_BYTES, at + 1)
    return at >= 0


class DeviceOutput(Output, Delivery):
    """Results that stay on the device, in a stretch of an array of the caller's library.

    Their first `mirrored` words also go to the mirror: from the kernel that draws, or if others follow that,
    by a copy after the last. Without a mirror they belong to a graph, and every replay overwrites them.
    """

    __slots__ = ("_context", "_copied", "_expanded_address", "_mirror", "_span", "_stream", "_stretch")
    library: CudaLibrary

    def __init__(
        self,
        context: Context,
        fields: Any,
        library: CudaLibrary,
        width: int,
        stretch: tuple[Any, int, int],
        mirror: Mirror | None,
        mirrored: int,
        stream: tuple[int, Any],
    ) -> None:
        self._context, self.fields, self.library = context, fields, library
        self._stretch, self._mirror, self._stream = stretch, mirror, stream
        self._copied: memoryview | None = None
        self.expanded = None
        if width:
            words, self._expanded_address = library.empty(fields.rows * width)
            self.expanded = words.reshape(fields.rows, width)
        if mirror:
            at = mirror.used[0]
            mirror.used[0] = end = at + mirrored
            self._span = at, end

    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        address, mirror = self._stretch[2], self._mirror
        if self.expanded is not None:
            return address, UNBOUND, self._expanded_address + 4 * first_row * self.expanded.shape[1]
        if mirror is None or self.fields.words > self.fields.head:
            return address, UNBOUND, UNBOUND
        return address, mirror.address + 4 * self._span[0], UNBOUND

    def collect(self, first_row: int, rows: int) -> None:
        pass

    def output(self) -> Output:
        if self._mirror and (self.fields.words > self.fields.head or self.expanded is not None):
            context, (at, end) = self._context, self._span
            order = self._mirror.address + 4 * at, self._stretch[2], 4 * (end - at), self._stream[0]
            context.enqueue(context.library.cuMemcpyDtoHAsync_v2, *order)
        return self

    def ready(self) -> bool:
        context = self._context
        if context.device.forked and self._copied is None:
            raise context.device.fork_error()
        if self._mirror is None and self._copied is None:
            return self._is_idle(self.library.stream()[0])
        if self._arrived() is None:
            with context.active():  # else asking could ruin another thread's capture
                if not context.is_capturing(self._stream[0]):
                    self._ask_the_driver()
        return self._arrived() is not None

    def head(self) -> memoryview:
        """It may go on past the head."""
        if self._context.device.forked and self._copied is None:
            raise self._context.device.fork_error()
        if self._mirror is None and self._copied is None:
            return self._downloaded(self.fields.head).data
        polls = 0
        while (words := self._arrived()) is None:
            polls += 1
            if polls % _POLLS == _FIRST_ASKED:
                self._ask_the_driver()
        return words

    def on_host(self) -> Output:
        words, count = self._copied or self.head(), self.fields.words
        array = words if len(words) == count else self._downloaded(count)
        expanded = None if self.expanded is None else self.library.to_numpy(self.expanded)
        return Output(self.fields, NUMPY, array, expanded)

    def field(self, start: int, shape: tuple[int, ...], floats: bool = False) -> Any:
        array, at, _ = self._stretch
        words = array[at + start : at + start + math.prod(shape)]
        words = self.library.as_floats(words) if floats else words
        return words.reshape(shape) if shape[1:] else words

    def columns(self, start: int, end: int, floats: bool = False) -> Any:
        words = self.expanded[:, start:end]
        return self.library.as_floats(words) if floats else words

    def _arrived(self) -> memoryview | None:
        if mirror := self._mirror:  # else it was read, perhaps just now by another thread
            words = mirror.view[self._span[0] : self._span[1]]
            if not _is_pending(words.tobytes()):
                # The copy that is kept comes second: the first may have caught a word half written.
                self._copied = memoryview(words.tobytes()).cast("i")
                self._mirror = None
        return self._copied

    def _ask_the_driver(self) -> None:
        """Sends off launches that it held back, and raises if the result will never come."""
        if self._is_idle(self._stream[0]) and self._arrived() is None:
            raise DeviceError(f"{self._context.device.label} finished without writing this result")

    def _is_idle(self, stream: int) -> bool:
        context = self._context
        if (
            context.driver.ctxGetCurrent() == context.handle
            and context.library.cuStreamQuery(stream) == _NOT_READY
        ):
            return False
        with context.active():
            status = context.library.cuStreamQuery(stream)
            context.check(0 if status == _NOT_READY else status)
        return bool(status != _NOT_READY)

    def _downloaded(self, count: int) -> np.ndarray[Any, Any]:
        words, runtime = np.empty(count, np.int32), self._context.runtime
        with self._context.active():
            runtime.deviceSynchronize()  # a replay may be on any stream
            runtime.memcpy(words.ctypes.data, self._stretch[2], words.nbytes, runtime.memcpyDeviceToHost)
        return words
