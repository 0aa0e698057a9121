"""Inputs made by integer arithmetic, so that no NumPy release or maths library can change them."""

from typing import Any

import numpy as np

from ..inputs.array_libraries import Library, TensorView

INF, NAN = float("inf"), float("nan")


def integers(key: int, shape: int | tuple[int, ...], below: int) -> Any:
    """SplitMix64 of a counter."""
    count = int(np.prod(shape))
    bits = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(key << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    return ((bits ^ bits >> np.uint64(31)) % np.uint64(below)).astype(np.int64).reshape(shape)


def bell(key: int, rows: int, width: int, deviation: float = 2) -> Any:
    """Bell-shaped rows around 0, with nearly no ties."""
    sums = integers(key, (3, rows, width), 1 << 22).sum(axis=0) - (3 << 21)
    return sums.astype(np.float32) * np.float32(deviation / (1 << 21))


def peaked(key: int, rows: int, width: int) -> Any:
    """Like a model's rows: a few dozen tokens stand out from a wide bell."""
    logits = bell(key, rows, width)
    head = min(40, width // 3)
    for row, columns in enumerate(integers(key + 1, (rows, head), width)):
        for place, column in enumerate(columns):
            logits[row, column] = logits[row, column] / 8 + np.float32(13 - place / 5)
    return logits


def levels(key: int, rows: int, width: int, count: int) -> Any:
    """Rows of `count` different values, half a nat apart."""
    return integers(key, (rows, width), count).astype(np.float32) / 2 - 1


def adjacent(key: int, rows: int, width: int, count: int) -> Any:
    """Rows of `count` adjacent floats, from 1 up."""
    return (integers(key, (rows, width), count) + 0x3F800000).astype(np.int32).view(np.float32)


def mask_words(allowed: Any) -> Any:
    """A bool mask as int32 words, with every bit past its end set."""
    padding = np.ones((*allowed.shape[:-1], -allowed.shape[-1] % 32), bool)
    return np.packbits(np.concatenate([allowed, padding], -1), axis=-1, bitorder="little").view(np.int32)


class _Bfloat16(Library):
    """NumPy has no bfloat16, so these arrays are its bits in uint16."""

    def adopt(self, value: Any) -> Any:
        return value.tensor

    def dtype(self, array: Any) -> str:
        return "bfloat16"


_BFLOAT16 = _Bfloat16()


def as_type(logits: Any, dtype: str) -> Any:
    if dtype == "bfloat16":
        return TensorView(_BFLOAT16, (logits.view(np.uint32) >> 16).astype(np.uint16), logits.shape, dtype)
    with np.errstate(over="ignore"):
        return logits.astype(dtype)
