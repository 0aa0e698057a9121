"""One sampler's work on a CUDA device. It runs on the stream of whichever arrays a call brings."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...inputs.array_libraries import CudaLibrary, Library
from ...inputs.matrices import ITEM_BYTES, Matrix
from ..kernels import TABLE_WORDS, Launch
from ..queue import SMALL_WRITE, Buffer, CopiedDelivery, Program, Queue, transfer_size
from ..results import Delivery
from .context import Context
from .memory import Allocation, Mirror, MirrorPool
from .program import CudaProgram
from .results import DeviceOutput

_SLAB_WORDS = 1 << 12
_UPLOAD_WORDS = 1 << 22
_MOST_MIRRORED = 1 << 14  # words of a result; of a larger one, only the head is
_MOST_UPLOADS = 64  # in flight; then the host waits for the oldest
_PER_THREAD_STREAM = 2


class CudaQueue(Queue):
    def __init__(self, context: Context, mirrors: MirrorPool) -> None:
        self._context, self._runtime, self._mirrors = context, context.runtime, mirrors
        self._label = context.device.label
        self._stream: list[Any] = [0, None]  # this call's, and what keeps it alive
        self._last_stream: tuple[int, Any] = 0, None  # where the last work outside a capture went
        self._other_streams: list[int] = []  # of inputs from a second library
        self._cell: Allocation | None = None
        self._uploads: list[tuple[Allocation, Any]] = []  # oldest first, each with the event of its last use
        self._landings: dict[str, Buffer] = {}
        self._slab: tuple[Library, Any, int] | None = None
        self._slab_used = 0
        self._mirror: Mirror | None = None

    def begin(self, inputs: dict[str, Matrix]) -> bool:
        own, self._other_streams = None, []
        for matrix in inputs.values():
            if matrix.address is None:
                continue
            library = matrix.library
            if library.backend != self._label:
                matrix.move_to_host()
            elif own is None:
                own = library
                self._follow(library.stream())  # type: ignore[attr-defined]
            elif library is not own and not self.capturing:
                self._other_streams.append(library.stream()[0])  # type: ignore[attr-defined]
                self._order(self._other_streams[-1], self._stream[0])
        if own is None:
            self._leave_capture()
        return own is not None

    def end(self) -> None:
        for other in self._other_streams:
            self._order(self._stream[0], other)

    def address(self, matrix: Matrix, element: int) -> tuple[Any, int]:
        size = ITEM_BYTES[matrix.dtype]
        address = matrix.address + element * size
        return address & ~15, (address & 15) // size

    def allocate(self, words: int) -> Buffer:
        allocation = Allocation(self._context, words)
        return Buffer(allocation.address, words, allocation)

    allocate_stage = allocate

    def stage(self, buffer: Buffer, array: Any) -> Any:
        self._upload(buffer.handle, array)
        return buffer.handle

    def table(self, buffer: Buffer, words: list[int] | None = None) -> Any:
        if words is not None:
            if len(words) <= TABLE_WORDS:
                return struct.pack(f"Q{len(words)}I", 0, *words)
            self._upload(buffer.handle, np.array(words, np.uint32))
        return struct.pack("Q", buffer.handle)

    def movable(self, buffer: Buffer) -> Any:
        self._cell = self._cell or Allocation(self._context, 2)
        self._upload(self._cell.address, np.array([buffer.handle], np.uint64))
        with self._context.active():  # the old buffer is about to be freed
            self._runtime.streamSynchronize(self._stream[0])
        return self._cell.address

    def write(self, buffer: Buffer, start: int, words: Any) -> None:
        for done in range(0, len(words), _UPLOAD_WORDS):
            self._upload(buffer.handle + 4 * (start + done), words[done : done + _UPLOAD_WORDS])

    def read(self, buffer: Buffer, start: int, count: int) -> Any:
        words = np.empty(count, np.uint32)
        with self._context.active():
            self._copy(words.ctypes.data, buffer.handle + 4 * start, words.nbytes)
            self._runtime.streamSynchronize(self._stream[0])
        return words

    def copy(self, target: Buffer, target_start: int, source: Buffer, source_start: int, count: int) -> None:
        with self._context.active():
            self._copy(target.handle + 4 * target_start, source.handle + 4 * source_start, 4 * count)

    def load(self, launches: list[Launch]) -> Program:
        self._context.device.compile([launch.kernel for launch in launches])
        return CudaProgram(self._context, self._stream, launches)

    def deliver(self, fields: Any, library: Library, width: int) -> Delivery:
        if library.backend != self._label or not library.keeps_results:
            return CopiedDelivery(self, fields, library, width)
        own: Any = library
        try:
            stretch, stream = self._stretch(own, fields.words), self._last_stream
            if self.capturing:
                return DeviceOutput(self._context, fields, own, width, stretch, None, 0, stream)
            words = fields.words if fields.words <= _MOST_MIRRORED else fields.head
            if self._mirror is None or self._mirror.used[0] + words > self._mirror.size:
                self._mirror = None
                self._mirror = self._mirrors.take(words)
            return DeviceOutput(self._context, fields, own, width, stretch, self._mirror, words, stream)
        except (RuntimeError, MemoryError) as error:
            raise self._context.failure(error) from error

    def landing(self, name: str, words: int) -> Buffer:
        if name not in self._landings or self._landings[name].words < words:
            self._landings.pop(name, None)
            self._landings[name] = self.allocate(transfer_size(words, 1, _UPLOAD_WORDS))
        return self._landings[name]

    def landed(self, landing: Buffer, count: int) -> Any:
        return self.read(landing, 0, count).view(np.int32)

    def trim(self) -> None:
        if not self.capturing:
            self._uploads.clear()
            self._landings.clear()
            self._slab = self._mirror = None

    def host_bytes(self) -> int:
        return sum(allocation.words.nbytes for allocation, _ in self._uploads)

    @contextmanager
    def fenced(self) -> Iterator[None]:
        self._leave_capture()
        with self._context.active():
            self._runtime.deviceSynchronize()
        yield
        with self._context.active():
            self._runtime.streamSynchronize(self._stream[0])

    def _follow(self, stream: tuple[int, Any]) -> None:
        handle = stream[0]
        try:
            self.capturing = handle != 0 and self._runtime.streamIsCapturing(handle)
        except RuntimeError as error:
            raise self._context.failure(error) from error
        if handle == _PER_THREAD_STREAM and not self.capturing:
            # That handle is another stream in each thread. The default stream is in order with all of them.
            handle, stream = 0, (0, None)
        self._stream[:] = stream
        if handle != self._last_stream[0] and not self.capturing:
            self._order(self._last_stream[0], handle)
            # Its library would reuse the slab in the order of the old stream.
            self._last_stream, self._slab = stream, None

    def _leave_capture(self) -> None:
        self.capturing = False
        self._stream[:] = self._last_stream

    def _order(self, earlier: int, later: int) -> None:
        if earlier != later:
            with self._context.active():
                event = self._context.cupy.cuda.Event(disable_timing=True)
                self._runtime.eventRecord(event.ptr, earlier)
                self._runtime.streamWaitEvent(later, event.ptr)

    def _stretch(self, library: CudaLibrary, words: int) -> tuple[Any, int, int]:
        """An array, and a place in it that no other result has or will have, and its address."""
        if self.capturing or words > _SLAB_WORDS // 4:
            array, address = library.empty(words)
            return array, 0, address
        if self._slab is None or self._slab[0] is not library or self._slab_used + words > _SLAB_WORDS:
            self._slab, self._slab_used = (library, *library.empty(_SLAB_WORDS)), 0
        at = self._slab_used
        self._slab_used += words + 3 & ~3
        return self._slab[1], at, self._slab[2] + 4 * at

    def _copy(self, target: int, source: int, size: int) -> None:
        self._leave_capture()
        if size:
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, self._stream[0])

    def _upload(self, address: int, array: Any) -> None:
        """The caller may refill the array, and nobody waits."""
        self._leave_capture()
        context, size, stream = self._context, array.nbytes, self._stream[0]
        send = context.library.cuMemcpyHtoDAsync_v2
        if size <= 4 * SMALL_WRITE:  # the driver buffers so few itself, if they are not pinned
            context.enqueue(send, address, array.tobytes(), size, stream)
            return
        with context.active():
            allocation, event = upload = self._idle_upload(-(-size // 4))
            np.ndarray(array.shape, array.dtype, allocation.words)[...] = array
            context.check(send(address, allocation.address, size, stream))
            self._runtime.eventRecord(event.ptr, stream)
            self._uploads.append(upload)

    def _idle_upload(self, words: int) -> tuple[Allocation, Any]:
        """Pinned memory that no copy still reads, and the event that will say when the next one has."""
        done = [upload for upload in self._uploads[:4] if upload[1].done]
        upload = next((upload for upload in done if len(upload[0].words) >= words), None)
        if upload or len(self._uploads) >= _MOST_UPLOADS or len(done) == 4:
            spent = upload or self._uploads[0]
            spent[1].synchronize()
            self._uploads.remove(spent)
            upload = spent if len(spent[0].words) >= words else None
        if upload is None:
            size = transfer_size(words, 1024, _UPLOAD_WORDS)
            upload = (
                Allocation(self._context, size, host=True),
                self._context.cupy.cuda.Event(disable_timing=True),
            )
        return upload
