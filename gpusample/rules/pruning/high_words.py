"""The first 32 of the tokens' 64 random bits, which bound their noise. It is `noise.philox`, rearranged."""

from typing import Any

import numpy as np

from .. import noise

_WORD = 0xFFFFFFFF
_FEW = 100  # up to here, a call of NumPy costs more than its work

Key = tuple[int, int, int]  # seed, position and stream


def _rounds(quads: Any, key: Key, ones: int) -> tuple[Any, Any, Any, Any]:
    """For counters in 64-bit lanes: a uint64 array, or one Python integer with a 1 in each lane of `ones`.

    The second and fourth word keep the upper half of their product.
    """
    seed, position, stream = key
    low, high, words = seed & _WORD, seed >> 32, _WORD * ones
    a, b, c, d = quads, 0, position * ones, stream * ones
    for _ in range(10):
        left, right = a * noise.MULTIPLIERS[0], c * noise.MULTIPLIERS[1]
        a, c = right >> 32, left >> 32
        a ^= b
        a ^= low * ones
        a &= words
        c ^= d
        c ^= high * ones
        c &= words
        b, d = right, left
        low, high = (low + noise.KEY_STEPS[0]) & _WORD, (high + noise.KEY_STEPS[1]) & _WORD
    return a, b, c, d


def _of_quads(quads: Any, key: Key) -> Any:
    """uint32 [quads, 4]."""
    count, key = len(quads), (int(key[0]), int(key[1]), int(key[2]))
    if count <= _FEW:
        packed = int.from_bytes(quads.astype("<u8").tobytes(), "little")
        words = _rounds(packed, key, int.from_bytes(b"\1\0\0\0\0\0\0\0" * count, "little"))
        lanes = np.frombuffer(b"".join([word.to_bytes(8 * count, "little") for word in words]), "<u4")
        return lanes[::2].reshape(4, count).T
    return np.stack(_rounds(quads.astype(np.uint64), key, 1), axis=1, dtype=np.uint32, casting="unsafe")


def of_span(first: int, count: int, key: Key) -> Any:
    """For the tokens from `first` on."""
    return _of_quads(np.arange(first >> 2, (first + count + 3) >> 2), key).ravel()[first & 3 :][:count]


def of_tokens(tokens: Any, key: Key) -> Any:
    if len(tokens) > _FEW and (span := int(np.ptp(tokens)) + 1) < 4 * len(tokens):
        first = int(tokens.min())
        return of_span(first, span, key)[tokens - first]
    return _of_quads(tokens >> 2, key)[np.arange(len(tokens)), tokens & 3]
