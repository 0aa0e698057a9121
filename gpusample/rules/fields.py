"""How a rule declares its fields of `SamplingParams`, and the operands that backends compute with.

Devices disagree on division, roots and logarithms, so those of parameters are taken on the host, once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..inputs import values

# Takes the name to refuse a value under, so that a preset can use another program's spelling.
Check = Callable[[str, Any], Any]

UNBOUNDED = (1 << 31) - 1
_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)


class Field(NamedTuple):
    name: str
    type: Any  # the command line derives a flag from it
    default: Any  # neutral
    check: Check


not_negative = partial(values.real, low=0)
fraction = partial(values.real, low=0, high=1)
count = partial(values.integer, low=0)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


class Operand(NamedTuple):
    """A word of the record, computed from the settings. Kernels read it as `row_<name>`."""

    is_float: bool
    compute: Callable[[Any], Any]


def finite(value: float) -> np.float32:
    """The nearest float32 that is neither infinite nor subnormal."""
    return np.float32(0 if abs(value) < _SMALLEST else max(-_LARGEST, min(value, _LARGEST)))


def as_float(compute: Callable[[Any], float]) -> Operand:
    return Operand(True, lambda settings: finite(compute(settings)))


def as_positive_float(compute: Callable[[Any], float]) -> Operand:
    return as_float(lambda settings: max(compute(settings), _SMALLEST))


def as_count(compute: Callable[[Any], int | None], most: int = UNBOUNDED) -> Operand:
    """None is the most."""
    return Operand(False, lambda settings: most if (value := compute(settings)) is None else min(value, most))


def as_share(compute: Callable[[Any], float]) -> Operand:
    """A fraction in units of 2^-32. Rounded down, so that 0.6 of five equal tokens is three of them."""
    return as_count(lambda settings: int(compute(settings) * 2**32), 2**32 - 1)
