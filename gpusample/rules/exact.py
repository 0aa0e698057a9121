"""Arithmetic that gives the same bits everywhere: integers, comparisons, float32 add and multiply.

Functions take arrays or scalars. Callers ignore NumPy's overflow warnings: `saturate` absorbs them.
"""

from typing import Any

import numpy as np

Floats = Any  # a float32 array or scalar

F = np.float32
HUGE = F(1e30)  # stands for infinity among scores
LARGEST_SCORE = np.nextafter(HUGE, F(0))
LARGEST_FLOAT = np.finfo(F).max
SMALLEST_FLOAT = np.finfo(F).tiny
LOG2_E = F(1.442695)
LN_2 = F(0.6931472)
MASS_BITS = 40

# Fits at Chebyshev nodes, highest power first.
EXP2_TERMS = (0.00015461448, 0.0013390867, 0.009618057, 0.05550357, 0.2402265, 0.6931472, 1.0)
SHORT_EXP2_TERMS = (0.009582853, 0.055906426, 0.24024099, 0.6931242, 1.0)
LOG1P_TERMS = (
    0.090042025, -0.14257795, 0.1480646, -0.16575047, 0.19973105, -0.2500161, 0.3333366, -0.49999994, 1.0,
)  # fmt: skip


def bits_of(value: Floats) -> Any:
    return np.asarray(value, F).view(np.int32)


def _from_bits(bits: Any) -> Floats:
    return np.asarray(bits, np.int32).view(F)


def sanitize(logits: Floats) -> Floats:
    """Logits as scores: NaN is -HUGE, nothing lies beyond HUGE, and subnormals are +0."""
    scores: Floats = np.clip(logits, -HUGE, HUGE)
    scores[np.isnan(scores)] = -HUGE
    scores[np.abs(scores) < SMALLEST_FLOAT] = 0
    return scores


def saturate(value: Floats, limit: np.float32 = LARGEST_SCORE) -> Floats:
    """A computed value, finite, and +0 wherever a device might have flushed it."""
    return np.where(np.abs(value) <= SMALLEST_FLOAT, F(0), np.minimum(np.maximum(value, -limit), limit))


def _polynomial(terms: tuple[float, ...], x: Floats) -> Floats:
    total = F(terms[0]) * x + F(terms[1])
    for term in terms[2:]:
        total = total * x + F(term)
    return total


def exp2(power: Floats, terms: tuple[float, ...] = EXP2_TERMS) -> Floats:
    """2^power, with the power held within 125 of zero."""
    power = np.minimum(np.maximum(power, F(-125)), F(125))
    whole = np.rint(power)
    return _from_bits(bits_of(_polynomial(terms, power - whole)) + (whole.astype(np.int32) << 23))


def exp(z: Floats) -> Floats:
    return np.where(z < F(-86), F(0), exp2(z * LOG2_E))


def short_exp(z: Floats) -> Floats:
    """For z <= 0. Within 3e-6 of `exp`, and never 0."""
    return exp2(z * LOG2_E, SHORT_EXP2_TERMS)


def split(value: Floats) -> tuple[Floats, Floats]:
    """(e, f) with value = 2^e * (1 + f), and 1 + f within a factor of sqrt(2) of 1."""
    bits = bits_of(value)
    exponent = (bits - 0x3F3504F3) >> 23
    return exponent.astype(F), _from_bits(bits - (exponent << 23)) - F(1)


def log_of_split(exponent: Floats, fraction: Floats) -> Floats:
    return exponent * LN_2 + fraction * _polynomial(LOG1P_TERMS, fraction)


def log(value: Floats) -> Floats:
    return np.where(value > 0, log_of_split(*split(value)), -HUGE)


def reciprocal(value: Floats) -> Floats:
    """For values from 1e-37 to 1e37."""
    guess = _from_bits(0x7EF311C7 - bits_of(value))
    for _ in range(4):
        guess = guess + guess * (F(1) - value * guess)
    return guess


def sqrt(value: Floats) -> Floats:
    """For values from 1e-30 to 1e30."""
    inverse = _from_bits(0x5F3759DF - (bits_of(value) >> 1))
    for _ in range(3):
        inverse = inverse + F(0.5) * inverse * (F(1) - value * inverse * inverse)
    return value * inverse


def fixed(value: Floats) -> Any:
    """A value below 2^14 as an integer mass, whose sums do not depend on their order."""
    return (np.asarray(value, np.float64) * 2.0**MASS_BITS + 0.5).astype(np.int64)


def to_float(integer: Any) -> Floats:
    """A 64-bit integer, from three pieces that each convert exactly."""
    wide = np.asarray(integer).astype(np.uint64)
    high, middle, low = ((wide >> np.uint64(shift)) & np.uint64(0xFFFFFF) for shift in (48, 24, 0))
    return high.astype(F) * F(2**48) + (middle.astype(F) * F(2**24) + low.astype(F))


def from_fixed(mass: Any) -> Floats:
    return to_float(mass) * F(2.0**-MASS_BITS)


def rank_order(scores: Floats, first: int | None = None) -> Any:
    """The columns that are not banned, best first, ties by lower id.

    With `first`, only those that score at least as much as that many others.
    """
    floor = -LARGEST_SCORE
    if first is not None and first < len(scores):
        floor = max(floor, scores.max() if first == 1 else np.partition(scores, -first)[-first])
    columns = np.flatnonzero(scores >= floor)
    bits = bits_of(scores[columns])
    descending = ~(bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return np.sort(descending.astype(np.int64) << 32 | columns) & 0xFFFFFFFF
