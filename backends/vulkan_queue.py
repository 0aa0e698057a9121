"""One sampler's work on a Vulkan device. Every submission is waited for, so results are copies."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arguments import BUFFERS, Scalars
from ..arrays import Matrix
from ..errors import DeviceError, MemoryLimitError
from ..libraries import Library
from ..records import power_of_two
from ..result import Fields
from .base import Buffer, CopiedDelivery, Delivery, Kernel, Launch, Program, Queue
from .vulkan_recording import Dispatch, Recording

if TYPE_CHECKING:
    from .vulkan import VulkanDevice

_BOUND = [buffer.name for buffer in BUFFERS if not buffer.optional]
_COPY = Kernel("copy", 256)
_COPY_GROUPS = 128
_TRANSFER_WORDS = 1 << 22
_DIRECT_WORDS = 1 << 8  # kernels read an input this small straight from host memory
_MOST_RECORDINGS = 128


class _Staged(NamedTuple):
    host: Any
    device: Any
    words: int


class _Mapped(NamedTuple):
    """A tensor that the host can reach, and its words."""

    tensor: Any
    words: Any


class VulkanQueue(Queue):
    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self._mapped: dict[str, _Mapped] = {}
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # oldest first

    def begin(self, inputs: dict[str, Matrix]) -> None:
        self._check_manager()
        for matrix in inputs.values():
            if matrix.address is not None and matrix.library is not self._device.library:
                matrix.move_to_host()

    def resume(self, library: Library) -> bool:
        self._check_manager()
        return True

    def address(self, matrix: Matrix, element: int) -> tuple[Any, int]:
        return matrix.address, element

    def allocate(self, words: int) -> Buffer:
        return Buffer(self._device.tensor(words, "storage"), words)

    def allocate_stage(self, words: int) -> Buffer:
        if not self._device.shares_memory and (mapped := self._device.mapped_tensor(words)):
            return Buffer(mapped, words, _Mapped(mapped, mapped.data()))
        host = self._device.tensor(words, "host")
        direct = self._device.shares_memory or words <= _DIRECT_WORDS
        handle = host if direct else self._device.tensor(words, "storage")
        return Buffer(handle, words, _Mapped(host, host.data()), 0 if direct else words)

    def stage(self, buffer: Buffer, array: Any) -> Any:
        host, words = buffer.owner
        np.ndarray(array.shape, array.dtype, words)[...] = array
        return host if buffer.handle is host else _Staged(host, buffer.handle, -(-array.nbytes // 4))

    def movable(self, buffer: Buffer) -> Any:
        return buffer.handle

    def write(self, buffer: Buffer, start: int, words: Any) -> None:
        self._check_manager()
        for done in range(0, len(words), _TRANSFER_WORDS):
            part = words[done : done + _TRANSFER_WORDS]
            upload = self._host_tensor("upload", len(part))
            upload.words[: len(part)] = part
            self._copy(buffer.handle, start + done, upload.tensor, 0, len(part))

    def read(self, buffer: Buffer, start: int, count: int) -> Any:
        words = np.empty(count, np.uint32)
        for done in range(0, count, _TRANSFER_WORDS):
            part = words[done : done + _TRANSFER_WORDS]
            download = self._host_tensor("download", len(part))
            self._copy(download.tensor, 0, buffer.handle, start + done, len(part))
            part[:] = download.words[: len(part)]
        return words

    def copy(self, target: Buffer, target_start: int, source: Buffer, source_start: int, count: int) -> None:
        self._copy(target.handle, target_start, source.handle, source_start, count)

    def load(self, launches: list[Launch]) -> Program:
        return partial(self._submit, object(), launches)

    def deliver(self, fields: Fields, library: Library, width: int) -> Delivery:
        if 4 * fields.words > self._device.limits.buffer_bytes:
            raise MemoryLimitError(
                "the results exceed the device's largest buffer; use fewer rows or logprobs"
            )
        return CopiedDelivery(self, fields, library, width)

    def landing(self, name: str, words: int) -> Buffer:
        mapped = self._host_tensor(name, words)
        return Buffer(mapped.tensor, words, mapped.words.view(np.int32))

    def landed(self, landing: Buffer, count: int) -> Any:
        return landing.owner[:count].copy()

    def forget(self) -> None:
        self._recordings.clear()
        self._mapped.clear()

    def host_bytes(self) -> int:
        return sum(mapped.words.nbytes for mapped in self._mapped.values())

    def _host_tensor(self, name: str, words: int) -> _Mapped:
        mapped = self._mapped.get(name)
        if mapped is None or len(mapped.words) < words:
            # The stock build has no barrier towards the host, but for the one in its copy to a twin.
            kind = "device" if self._device.is_stock and name not in ("upload", "order") else "host"
            tensor = self._device.tensor(
                min(power_of_two(max(words, 1024)), max(words, _TRANSFER_WORDS)), kind
            )
            if mapped:
                self._recordings.clear()
            mapped = self._mapped[name] = _Mapped(tensor, tensor.data())
        return mapped

    def _submit(self, name: object, launches: list[Launch], handles: list[Any]) -> None:
        """`name` stands for the launches, which are slow to hash."""
        key = name, *handles
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._recordings[key] = self._record(launches, handles)
            if len(self._recordings) > _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        if self._device.collecting:
            self._device.collecting.dispatches += recording.dispatches
        else:
            recording.run()

    def _check_manager(self) -> None:
        if not self._device.placeholder.size():  # mapped memory went with it
            raise DeviceError(
                f"the kp.Manager of {self._device.label} was destroyed, and every sequence with it"
            )

    def _record(self, launches: list[Launch], handles: list[Any]) -> Recording:
        named = dict(zip((buffer.name for buffer in BUFFERS), handles, strict=True))
        uploads, bindings = [], []
        for name, staged in named.items():
            if isinstance(staged, _Staged):
                groups = min(-(-staged.words // (4 * _COPY.workgroup_size)), 8 * _COPY_GROUPS)
                uploads.append(Launch(_COPY, (groups, 1, 1), Scalars(tokens_width=staged.words)))
                bindings.append({"tokens": staged.host, "results": staged.device})
                named[name] = staged.device
        bindings += [named] * len(launches)
        outputs = (named["results"], named["expanded"])
        twinned = self._device.kp.TensorTypes.device
        read_back = [tensor for tensor in outputs if tensor is not None and tensor.tensor_type() == twinned]
        tensors = [[bound.get(name) for name in _BOUND] for bound in bindings]
        return Recording(self._device, map(Dispatch, uploads + launches, tensors), read_back)

    def _copy(self, target: Any, target_start: int, source: Any, source_start: int, count: int) -> None:
        self._check_manager()
        order = self._host_tensor("order", 4)
        order.words[:3] = source_start, target_start, count
        named = {"tokens": source, "results": target, "blocks": order.tensor}
        launch = Launch(_COPY, (_COPY_GROUPS if count > 4096 else 1, 1, 1), Scalars())
        self._submit(launch.grid, [launch], [named.get(buffer.name) for buffer in BUFFERS])
