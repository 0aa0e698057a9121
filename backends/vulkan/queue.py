"""One sampler's work on a Vulkan device. Every submission is waited for, so results are copies."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import MemoryLimitError
from ...inputs.array_libraries import Library
from ...inputs.matrices import Matrix
from ..kernels import Kernel, Launch
from ..queue import UNBOUND, Buffer, CopiedDelivery, Program, Queue, transfer_size
from ..results import Delivery
from .manager import Dispatch, Manager
from .recording import Recording
from .spares import Spare

_COPY = Kernel("copy", 256)
_COPY_SLOTS = {"copied_from": 0, "copied_to": 1, "copy_order": 2}
_COPY_GROUPS = 128
_TRANSFER_WORDS = 1 << 22
_DIRECT_WORDS = 1 << 8  # kernels read an input this small straight from host memory
_MOST_MAPPED_STATE = 1 << 22  # words. Such memory may be scarce, and logits gain more from it.
_MOST_RECORDINGS = 128


class _Staged(NamedTuple):
    host: Any
    device: Any
    words: int


class _Mapped(NamedTuple):
    """A tensor that the host can reach, and its words."""

    tensor: Any
    words: Any


def _drop(manager: Manager, recordings: dict[Any, Recording], tensors: tuple[Spare, ...]) -> None:
    if not manager.device.forked:
        recordings.clear()
        for each in tensors:
            manager.spares.give(each)


def _dispatch(launch: Launch, handles: list[Any]) -> Dispatch:
    return Dispatch(launch, [None if handles[slot] == UNBOUND else handles[slot] for slot in launch.slots])


class VulkanQueue(Queue):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._transfers: dict[str, Buffer] = {}
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # oldest first

    def begin(self, inputs: dict[str, Matrix]) -> bool:
        self._manager.check_alive()
        on_device = False
        for matrix in inputs.values():
            if matrix.library.backend is self._manager.device:
                on_device = True
            elif matrix.address is not None:
                matrix.move_to_host()
        return on_device

    def address(self, matrix: Matrix, element: int) -> tuple[Any, int]:
        return matrix.address, element

    def allocate(self, words: int) -> Buffer:
        storage = self._tensor("storage", words)
        return self._watched(Buffer(storage.tensor, words), storage)

    def allocate_written(self, words: int) -> Buffer:
        mapped = self._tensor("mapped", words) if words <= _MOST_MAPPED_STATE else None
        if mapped is None or mapped.tensor is None:
            return self.allocate(words)
        return self._watched(
            Buffer(mapped.tensor, words, _Mapped(mapped.tensor, mapped.tensor.data())), mapped
        )

    def allocate_stage(self, words: int) -> Buffer:
        manager = self._manager
        host = None if manager.shares_memory else self._tensor("mapped", words)
        direct = True
        if host is None or host.tensor is None:
            host, direct = self._tensor("host", words), manager.shares_memory or words <= _DIRECT_WORDS
        owner = _Mapped(host.tensor, host.tensor.data())
        if direct:
            return self._watched(Buffer(host.tensor, words, owner), host)
        storage = self._tensor("storage", words)
        return self._watched(Buffer(storage.tensor, words, owner, words), host, storage)

    def stage(self, buffer: Buffer, array: Any) -> Any:
        host, words = buffer.owner
        np.ndarray(array.shape, array.dtype, words)[...] = array
        return host if buffer.handle is host else _Staged(host, buffer.handle, -(-array.nbytes // 4))

    def table(self, buffer: Buffer, words: list[int] | None = None) -> Any:
        self._manager.check_alive()
        return buffer.handle if words is None else self.stage(buffer, np.array(words, np.uint32))

    def movable(self, buffer: Buffer) -> Any:
        return buffer.handle

    def write(self, buffer: Buffer, start: int, words: Any) -> None:
        self._manager.check_alive()
        if isinstance(buffer.owner, _Mapped):
            buffer.owner.words[start : start + len(words)] = words
            return
        for done in range(0, len(words), _TRANSFER_WORDS):
            part = words[done : done + _TRANSFER_WORDS]
            upload = self.landing("upload", len(part))
            upload.owner[: len(part)] = part.view(np.int32)
            self.copy(buffer, start + done, upload, 0, len(part))

    def read(self, buffer: Buffer, start: int, count: int) -> Any:
        words = np.empty(count, np.int32)
        for done in range(0, count, _TRANSFER_WORDS):
            part = words[done : done + _TRANSFER_WORDS]
            download = self.landing("download", len(part))
            self.copy(download, 0, buffer, start + done, len(part))
            part[:] = download.owner[: len(part)]
        return words.view(np.uint32)

    def copy(self, target: Buffer, target_start: int, source: Buffer, source_start: int, count: int) -> None:
        self._manager.check_alive()
        order = self.landing("order", 4)
        order.owner[:3] = source_start, target_start, count
        launch = Launch.of(_COPY, (_COPY_GROUPS if count > 4096 else 1, 1, 1), _COPY_SLOTS, {})
        self._submit(launch.grid, [launch], [source.handle, target.handle, order.handle])

    def load(self, launches: list[Launch]) -> Program:
        return partial(self._submit, object(), launches)

    def deliver(self, fields: Any, library: Library, width: int) -> Delivery:
        if 4 * fields.words > self._manager.device.limits.buffer_bytes:
            raise MemoryLimitError(
                "the results exceed the device's largest buffer; use fewer rows or logprobs"
            )
        return CopiedDelivery(self, fields, library, width)

    def landing(self, name: str, words: int) -> Buffer:
        buffer = self._transfers.get(name)
        if buffer is None or buffer.words < words:
            # The stock build has no barrier towards the host, but for the one in a device tensor's copy back.
            kind = "host" if self._manager.has_barriers or name in ("upload", "order") else "device"
            words = transfer_size(words, 1024, _TRANSFER_WORDS)
            made = self._tensor(kind, words)
            buffer = self._watched(Buffer(made.tensor, words, made.tensor.data().view(np.int32)), made)
            self._transfers[name] = buffer
        return buffer

    def landed(self, landing: Buffer, count: int) -> Any:
        return landing.owner[:count].copy()

    def trim(self) -> None:
        self._transfers.clear()
        self._manager.spares.clear()

    def close(self) -> None:
        self._transfers.clear()

    def host_bytes(self) -> int:
        return sum(4 * buffer.words for buffer in self._transfers.values())

    def _tensor(self, kind: str, words: int) -> Spare:
        return Spare(kind, words, self._manager.tensor(words, kind))

    def _watched(self, buffer: Buffer, *tensors: Spare) -> Buffer:
        """Recordings would keep its tensors in use, so they go when it does."""
        weakref.finalize(buffer, _drop, self._manager, self._recordings, tensors).atexit = False
        return buffer

    def _submit(self, name: object, launches: list[Launch], handles: list[Any]) -> None:
        """`name` stands for the launches, which are slow to hash."""
        key = name, *handles
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._recordings[key] = self._record(launches, list(handles))
            if len(self._recordings) > _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        recording.run()

    def _record(self, launches: list[Launch], handles: list[Any]) -> Recording:
        uploads = []
        for slot, staged in enumerate(handles):
            if isinstance(staged, _Staged):
                groups = min(-(-staged.words // (4 * _COPY.workgroup_size)), 8 * _COPY_GROUPS)
                launch = Launch.of(_COPY, (groups, 1, 1), _COPY_SLOTS, {"copied_words": staged.words})
                uploads.append(_dispatch(launch, [staged.host, staged.device, UNBOUND]))
                handles[slot] = staged.device
        return Recording(self._manager, uploads + [_dispatch(launch, handles) for launch in launches])
