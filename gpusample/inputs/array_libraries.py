"""The array libraries that inputs come from and results go back to. None is imported unasked."""

from __future__ import annotations

import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_PLAIN = {int, float, list, tuple}
_LONG_LIST = 100
# A matrix's data, its address, its row stride, and how many bytes it lies past a multiple of 16.
Location = tuple[Any, Any, int, int | None]


def _kinds_within(members: Any) -> set[type]:
    kinds = set(map(type, members))
    if list in kinds or tuple in kinds:
        kinds.update(*[_kinds_within(each) for each in members if isinstance(each, list | tuple)])
    return kinds


def _refuse_what_numpy_would_misread(value: Any) -> None:
    kinds = _kinds_within([value])
    if kinds <= _PLAIN:
        return
    if any(kind.__module__.startswith("numpy.ma") for kind in kinds):
        raise ValueError(
            "a masked array's mask would be ignored; pass its data, and the allowed tokens as mask="
        )
    if kinds & {bool, np.bool_} and kinds - {bool, np.bool_, list, tuple, np.ndarray}:
        raise ValueError("it holds bools among its numbers")


def _as_array(value: Any) -> Any:
    if type(value) is list and len(value) > _LONG_LIST and type(value[0]) is int:
        with suppress(struct.error):  # a prompt. NumPy takes five times as long, most of it to find the type.
            integers = np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
            plain = type(sum(value, 0.0)) is float  # only of ints and bools; quicker than asking each
            maybe_bools = map(value.__getitem__, np.flatnonzero(integers <= 1).tolist())
            _refuse_what_numpy_would_misread([0, *maybe_bools] if plain else value)
            return integers
    _refuse_what_numpy_would_misread(value)
    return np.asarray(value)


class Library:
    """NumPy. The other libraries say where they differ."""

    backend: Any = None  # where the arrays live: the name or handle of a device, or None for the host
    keeps_results = False  # on the CUDA device; otherwise they come back through `from_numpy`

    def adopt(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
                return np.from_dlpack(value)
            value = _as_array(value)
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))

    def dtype(self, array: Any) -> str:
        return _name_of(array.dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        with np.errstate(over="ignore"):
            return array.astype(dtype)

    def to_numpy(self, array: Any) -> Any:
        """bfloat16 comes as its bits, in uint16."""
        return array.view(np.uint16) if self.dtype(array) == "bfloat16" else array

    def from_numpy(self, array: Any) -> Any:
        return array

    def locate(self, array: Any, rows: int, width: int) -> Location:
        """The array as rows with adjacent columns. On the host it has no address, and is NumPy's."""
        return self.to_numpy(array).reshape(rows, width), None, 0, None


class CudaLibrary(Library):
    """Arrays on one CUDA device."""

    keeps_results = True

    def __init__(self, index: int) -> None:
        self.backend = f"cuda:{index}"
        self.index = index

    def stream(self) -> tuple[int, Any]:
        """The current stream's handle, and what keeps it alive."""
        raise NotImplementedError

    def empty(self, words: int) -> tuple[Any, int]:
        """An int32 array and its address."""
        raise NotImplementedError

    def as_floats(self, words: Any) -> Any:
        return words.view(np.float32)


class Torch(Library):
    """PyTorch tensors that are not on a CUDA device."""

    def __init__(self, device: Any) -> None:
        self.torch = sys.modules["torch"]
        self.device = device

    def adopt(self, value: Any) -> Any:
        return value.detach() if value.requires_grad else value

    def convert(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self.torch, dtype))

    def to_numpy(self, array: Any) -> Any:
        if array.dtype == self.torch.bfloat16:
            return array.cpu().view(self.torch.int16).numpy().view(np.uint16)
        return array.cpu().numpy()

    def from_numpy(self, array: Any) -> Any:
        return self.torch.from_numpy(array).to(self.device)


class TorchCuda(Torch, CudaLibrary):
    def __init__(self, index: int) -> None:
        Torch.__init__(self, f"cuda:{index}")
        CudaLibrary.__init__(self, index)

    def locate(self, array: Any, rows: int, width: int) -> Location:
        stride = width
        if not array.is_contiguous():
            array = array.reshape(rows, width)
            if array.stride(1) == 1 or width == 1:
                stride = array.stride(0)
            else:
                array = array.contiguous()
        address = array.data_ptr()
        return array, address, stride, address & 15

    def stream(self) -> tuple[int, Any]:
        # torch.cuda.current_stream() takes longer than a kernel launch. PyTorch never destroys a stream.
        return self.torch._C._cuda_getCurrentRawStream(self.index), None

    def empty(self, words: int) -> tuple[Any, int]:
        with self.torch.inference_mode(False):  # results may be used outside the caller's mode
            array = self.torch.empty(words, dtype=self.torch.int32, device=self.device)
        return array, array.data_ptr()

    def as_floats(self, words: Any) -> Any:
        return words.view(self.torch.float32)


class CuPy(CudaLibrary):
    def __init__(self, index: int) -> None:
        import cupy

        super().__init__(index)
        self.cupy = cupy

    def adopt(self, value: Any) -> Any:
        return value

    def convert(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(dtype)

    def to_numpy(self, array: Any) -> Any:
        return super().to_numpy(array.get())

    def from_numpy(self, array: Any) -> Any:
        with self.cupy.cuda.Device(self.index):
            return self.cupy.asarray(array)

    def locate(self, array: Any, rows: int, width: int) -> Location:
        if array.ndim != 2:
            with array.device:
                array = array.reshape(rows, width)
        size, address = array.itemsize, array.data.ptr
        stride, step = array.strides
        if step != size or stride < 0 or (stride | address) % size:
            with array.device:
                array = array.copy()
            stride, address = width * size, array.data.ptr
        return array, address, stride // size, address & 15

    def stream(self) -> tuple[int, Any]:
        stream = self.cupy.cuda.get_current_stream(self.index)
        return stream.ptr, stream

    def empty(self, words: int) -> tuple[Any, int]:
        with self.cupy.cuda.Device(self.index):
            array = self.cupy.empty(words, np.int32)
        return array, array.data.ptr


class DlpackCuda(CuPy):
    """Any other library's CUDA arrays: read in place through CuPy, answered in NumPy."""

    keeps_results = False

    def adopt(self, value: Any) -> Any:
        with self.cupy.cuda.Device(self.index):
            return self.cupy.from_dlpack(value)

    def from_numpy(self, array: Any) -> Any:
        return array


@dataclass(frozen=True)
class TensorView:
    """A `kp.Tensor` read as a contiguous array. `device.view` makes one."""

    library: Library
    tensor: Any
    shape: tuple[int, ...]
    dtype: str

    def reshape(self, *shape: int) -> TensorView:
        return TensorView(self.library, self.tensor, shape, self.dtype)


class Kompute(Library):
    def __init__(self, device: Any) -> None:
        self.backend = device

    def adopt(self, value: Any) -> Any:
        if not value.tensor.size():
            raise ValueError("its kp.Tensor was destroyed")
        return value

    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        raise ValueError(f"a kp.Tensor cannot be converted from {array.dtype} to {dtype}")

    def to_numpy(self, array: Any) -> Any:
        raise ValueError("a kp.Tensor can only be read by its own Vulkan device")

    def locate(self, array: Any, rows: int, width: int) -> Location:
        return array, array.tensor, width, 0


NUMPY = Library()
_DLPACK_CUDA = (2, 13)  # device memory, managed memory


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def shared_library(kind: type[Library], device: Any) -> Any:
    return kind(device)  # type: ignore[call-arg]


def library_of(value: Any) -> Library:
    library: Library = NUMPY
    if type(value) is np.ndarray or type(value) is list:
        pass
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        library = (
            shared_library(TorchCuda, value.get_device())
            if value.is_cuda and not torch.version.hip  # ROCm's tensors say that they are CUDA's
            else shared_library(Torch, value.device)
        )
    elif isinstance(value, TensorView):
        library = value.library
    elif (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        library = shared_library(CuPy, value.data.device_id)
    elif hasattr(value, "__dlpack_device__") and (place := value.__dlpack_device__())[0] in _DLPACK_CUDA:
        library = shared_library(DlpackCuda, place[1])
    elif type(value).__module__ == "kp":
        raise ValueError("a kp.Tensor has no shape; pass get_device('vulkan').view(tensor, shape, dtype)")
    return library
