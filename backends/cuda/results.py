"""Results that stay on a CUDA device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...errors import DeviceError
from ...inputs.array_libraries import CudaLibrary
from ..results import Delivery, Output
from .context import Context
from .memory import PENDING, Mirror

_NOT_READY = 600
_PENDING_BYTES = np.int32(PENDING).tobytes()  # no other words hold these, even across their edges
_POLLS = 64  # between asking the driver, which lets other threads run and reports a failed kernel


class DeviceOutput(Output, Delivery):
    """Results that stay on the device, in a stretch of an array of the caller's library.

    Without a mirror they belong to a graph, and every replay overwrites them.
    """

    __slots__ = (
        "_address",
        "_at",
        "_context",
        "_event",
        "_expanded_address",
        "_head",
        "_mirror",
        "_mirror_at",
        "_stream",
    )
    library: CudaLibrary

    def __init__(
        self,
        context: Context,
        fields: Any,
        library: CudaLibrary,
        width: int,
        stretch: tuple[Any, int, int],
        mirror: Mirror | None,
        stream: tuple[int, Any],
    ) -> None:
        self._context, self.fields, self.library, self._stream = context, fields, library, stream
        self.words, self._at, self._address = stretch
        self._mirror, self._mirror_at = mirror, 0
        self._head: memoryview | None = None
        self.expanded = self._event = None
        if width:
            words, self._expanded_address = library.empty(fields.rows * width)
            self.expanded = library.as_floats(words).reshape(fields.rows, width)
        if mirror:
            self._mirror_at = mirror.used[0]
            mirror.used[0] += fields.head

    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        mirror = self._mirror and self._mirror.address + 4 * self._mirror_at
        if self.expanded is None:
            return self._address, mirror, None
        return self._address, mirror, self._expanded_address + 4 * first_row * self.expanded.shape[1]

    def collect(self, first_row: int, rows: int) -> None:
        pass

    def output(self) -> Output:
        arrives_later = self.fields.words > self.fields.head or self.expanded is not None
        if self._mirror and arrives_later:
            with self._context.active():
                self._event = self._context.cupy.cuda.Event(disable_timing=True)
                self._context.runtime.eventRecord(self._event.ptr, self._stream[0])
        return self

    def ready(self) -> bool:
        if self._head is not None:
            return True
        if self._mirror is None:
            return self._is_idle(self.library.stream()[0])
        with self._context.active():
            return self._arrived() is not None and (self._event is None or self._event.done)

    def head(self) -> memoryview:
        if self._head is not None:
            return self._head
        if self._context.device.forked:
            raise self._context.device.fork_error()
        if self._mirror is None:
            return self._replayed_head()
        polls = 0
        while (head := self._arrived()) is None:
            polls += 1
            if polls % _POLLS == 0 and self._is_idle(self._stream[0]) and self._arrived() is None:
                raise DeviceError(f"{self._context.device.label} finished without writing this result")
        if self._event:
            with self._context.active():
                self._event.synchronize()
        self._head, self._mirror = head, None
        return head

    def field(self, start: int, shape: tuple[int, ...], floats: bool = False) -> Any:
        start += self._at
        words = self.words[start : start + math.prod(shape)]
        words = self.library.as_floats(words) if floats else words
        return words.reshape(shape) if shape[1:] else words

    def rows(self) -> Any:
        return self.expanded

    def _arrived(self) -> memoryview | None:
        mirror = self._mirror
        if mirror is None:  # another thread has just read it
            return self._head
        head = mirror.view[self._mirror_at : self._mirror_at + self.fields.head]
        # The copy that is kept comes second: the first may have caught a word half written.
        return None if _PENDING_BYTES in head.tobytes() else memoryview(head.tobytes()).cast("i")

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

    def _replayed_head(self) -> memoryview:
        words, runtime = np.empty(self.fields.head, np.int32), self._context.runtime
        with self._context.active():
            runtime.deviceSynchronize()  # the replay may be on any stream
            runtime.memcpy(words.ctypes.data, self._address, words.nbytes, runtime.memcpyDeviceToHost)
        return words.data
