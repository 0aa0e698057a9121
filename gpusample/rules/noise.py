"""Philox4x32-10, and the uniforms and Gumbel noise made from it."""

from enum import IntEnum
from typing import Any

import numpy as np

from . import exact
from .exact import F, Floats

_WORD = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
SERIES_LIMIT = F(0.29)  # below it, ln(1 - u) comes from u itself


class Stream(IntEnum):
    DRAW = 0
    XTC = 1
    ACCEPT = 2
    RESIDUAL = 3
    BLOCK = 4


def philox(counter: tuple[Any, Any, Any, Any], seed: Any) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words, as uint64, for counters and seeds that broadcast together."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    seed = np.asarray(seed, np.uint64)
    low, high = seed & _WORD, seed >> _HALF
    for _ in range(10):
        left, right = a * np.uint64(MULTIPLIERS[0]), c * np.uint64(MULTIPLIERS[1])
        a, b, c, d = (right >> _HALF) ^ b ^ low, right & _WORD, (left >> _HALF) ^ d ^ high, left & _WORD
        low, high = (low + np.uint64(KEY_STEPS[0])) & _WORD, (high + np.uint64(KEY_STEPS[1])) & _WORD
    return a, b, c, d


def noise_bits(tokens: Any, seed: Any, position: Any, stream: Any) -> Any:
    """The 64 random bits of each token in a one-dimensional array."""
    tokens = np.asarray(tokens, np.int64)
    words = np.choose(tokens & 3, philox((tokens >> 2, [[0], [1]], position, stream), seed))
    return words[0] << _HALF | words[1]


def uniform(bits: Any) -> Floats:
    return np.minimum((exact.to_float(bits) + F(0.5)) * F(2.0**-64), F(1 - 2.0**-24))


def gumbel(bits: Any) -> Floats:
    """-ln(-ln(1 - u)). Whichever of u and 1 - u is small keeps its precision."""
    u = uniform(bits)
    exponent, fraction = exact.split(uniform(~bits))
    small = u < SERIES_LIMIT
    return -exact.log(-exact.log_of_split(np.where(small, F(0), exponent), np.where(small, -u, fraction)))


def coin(seed: int, position: int, stream: Stream) -> Floats:
    return uniform(noise_bits([0], seed, position, stream))[0]
