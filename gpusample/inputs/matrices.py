"""Users' arrays, checked and seen as matrices."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from ..errors import BackendUnavailableError, ParameterError
from .array_libraries import NUMPY, Library, library_of
from .values import length_of

FLOAT_TYPES = ("float32", "float16", "bfloat16")
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "uint32": 4, "int64": 8, "bool": 1}


class Matrix:
    """The rows of an input. On the host `data` is a NumPy array and `address` is None.

    `form` is all that launches depend on.
    """

    __slots__ = ("address", "data", "dtype", "form", "library", "name", "rows", "shape", "stride", "width")

    def __init__(self, name: str, library: Library, array: Any, dtype: str) -> None:
        self.name, self.library, self.dtype = name, library, dtype
        self.shape: tuple[int, ...]
        self.shape = shape = array.shape
        if len(shape) == 2:
            rows, width = shape
        else:
            *leading, width = shape or (1,)
            rows = math.prod(leading)
        self.rows: int = rows
        self.width: int = width
        self.data, self.address, self.stride, offset = library.locate(array, rows, width)
        self.form = name, dtype, rows, width, self.stride, offset

    def move_to_host(self) -> None:
        """Results still go back to `library`."""
        try:
            data = self.library.to_numpy(self.data).reshape(self.rows, self.width)
        except ValueError as error:
            raise self.refusal(f"cannot be used here: {error}") from None
        moved = Matrix(self.name, NUMPY, data, self.dtype)
        self.data, self.address, self.stride, self.form = moved.data, None, moved.stride, moved.form

    def float32_row(self, row: int, columns: int) -> Any:
        """One row of a host matrix, which has either that row or one for all."""
        return _widen(self.data[row if self.rows > 1 else 0, :columns], self.dtype)

    def as_float32(self) -> Matrix:
        if self.dtype == "float32":
            return self
        if self.address is None:
            return self._like(_widen(self.data, self.dtype), "float32")
        try:
            return self._like(self.library.convert(self.data, "float32"), "float32")
        except ValueError as error:
            raise self.refusal(f"must have the type of the other logits: {error}") from None

    def as_column(self) -> Matrix:
        return self._like(self.data.reshape(self.width, 1), self.dtype)

    def _like(self, data: Any, dtype: str) -> Matrix:
        matrix = Matrix(self.name, NUMPY if self.address is None else self.library, data, dtype)
        matrix.library = self.library
        return matrix

    def refusal(self, problem: str) -> ParameterError:
        return ParameterError(self.name, f"{self.name} of shape {list(self.shape)} {problem}")


@cache
def _every_half() -> Any:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _widen(values: Any, dtype: str) -> Any:
    if dtype == "bfloat16":
        return np.left_shift(values, 16, dtype=np.uint32, casting="unsafe").view(np.float32)
    if dtype == "float16":  # on x86, NumPy's own conversion takes twice as long
        return _every_half().take(values.view(values.dtype.str.replace("f", "u")), mode="wrap")
    return values.astype(np.float32, copy=False)


def _read(
    name: str,
    value: Any,
    taken: tuple[str, ...],
    converted: tuple[str, ...],
    wanted: str,
    limits: tuple[int, int] | None = None,
) -> Matrix:
    """Types in `taken` are read in place, and those that begin like one of `converted` become taken[0]."""
    library = NUMPY
    try:
        library = library_of(value)
        array = library.adopt(value)
        dtype = library.dtype(array)
        if dtype not in taken:
            if not dtype.startswith(converted) and math.prod(array.shape):
                raise ValueError(f"it holds {dtype}")
            if limits and dtype == "uint64" and library.backend is None:  # the largest would turn negative
                _check_range(name, library.to_numpy(array), *limits)
            array, dtype = library.convert(array, taken[0]), taken[0]
        matrix = Matrix(name, library, array, dtype)
        if limits and matrix.address is None:
            _check_range(name, matrix.data, *limits)
        return matrix
    except ParameterError:
        raise
    except (ValueError, TypeError, BufferError, OverflowError, RuntimeError) as error:
        if (
            isinstance(error, RuntimeError) and library.backend is not None
        ):  # the device's fault, not the value's
            raise
        raise ParameterError(name, f"{name} must be an array of {wanted}: {error}") from None
    except ModuleNotFoundError as error:
        remedy = "install gpusample's cuda12 or cuda13 extra"
        raise BackendUnavailableError(f"{name} is on a CUDA device, which needs CuPy: {remedy}") from error


def read_floats(name: str, value: Any, taken: tuple[str, ...] = FLOAT_TYPES) -> Matrix:
    return _read(name, value, taken, ("float", "bfloat", "int", "uint"), "numbers")


def read_integers(name: str, value: Any, longest: int, limits: tuple[int, int] | None = None) -> Matrix:
    """Refuses a list or row above `longest` unread, and a value on the host outside the `limits`."""
    if not hasattr(value, "shape"):
        nested = isinstance(value, list | tuple) and value and length_of(value[0])
        if (max(map(length_of, value)) if nested else length_of(value)) > longest:
            raise ParameterError(name, f"{name} is too long; the limit is {longest}")
    return _read(name, value, ("int64", "int32"), ("int", "uint"), "integers", limits)


def evened(name: str, value: Any, longest: int) -> Any:
    """A list of arrays, or of lists of unequal length, as one array padded with -1. Other values stay."""
    if not isinstance(value, list | tuple) or not value:
        return value
    holds_lists = isinstance(value[0], list | tuple | range)
    if len(set(map(length_of, value))) == 1 if holds_lists else len(getattr(value[0], "shape", ())) != 1:
        return value
    rows = [read_on_host(name, row, longest, (-(1 << 63), (1 << 63) - 1)) for row in value]
    for row in rows:
        if len(row.shape) != 1 or row.width > longest:
            raise ParameterError(name, f"each row of {name} must be a list of at most {longest} integers")
    padded = np.full((len(rows), max(row.width for row in rows)), -1, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: row.width] = row.data[0]
    return padded


def read_mask(value: Any, vocab_size: int) -> Matrix:
    """A host mask always comes back as words, which are an eighth of the upload."""
    mask = _read("mask", value, ("bool", "int32", "uint32"), (), "bool, or of int32 words of 32 tokens each")
    covered = mask.width * (1 if mask.dtype == "bool" else 32)
    if covered < vocab_size or not mask.shape:
        raise mask.refusal(f"covers {covered} tokens, but the vocabulary has {vocab_size}")
    if mask.dtype != "bool" or mask.address is not None:
        return mask
    packed = np.zeros((mask.rows, -(-vocab_size // 32) * 4), np.uint8)
    packed[:, : -(-vocab_size // 8)] = np.packbits(mask.data[:, :vocab_size], axis=1, bitorder="little")
    words = Matrix("mask", NUMPY, packed.view(np.int32), "int32")
    words.shape = mask.shape
    return words


def read_on_host(name: str, value: Any, longest: int, limits: tuple[int, int]) -> Matrix:
    """Integers that the host must know, wherever they come from."""
    matrix = read_integers(name, value, longest, limits)
    if matrix.address is not None:
        matrix.move_to_host()
        _check_range(name, matrix.data, *limits)
    return matrix


def _check_range(name: str, data: Any, low: int, high: int) -> None:
    for extreme in (int(data.min()), int(data.max())) if data.size else ():
        if not low <= extreme <= high:
            raise ParameterError(name, f"{name} must lie between {low} and {high}, not {extreme}")
