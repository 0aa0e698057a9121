"""Checks of single values. Each returns the value in plain Python form, or refuses it by name."""

import itertools
import math
import numbers
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..errors import ParameterError
from ..limits import MAX_INTEGER_BITS, MAX_ITEMS, MAX_TOKEN_ID

_Value = TypeVar("_Value")


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print integers of thousands of digits.
        return repr(x) if x.bit_length() <= 128 else f"an integer of {x.bit_length()} bits"


brief = _Brief().repr


def refusal(name: str, wanted: str, value: object) -> ParameterError:
    return ParameterError(name, f"{name} must be {wanted}, not {brief(value)}")


def _span(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""


def _as_float(value: object) -> float:
    """NaN for whatever is not a number that a float can hold."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        return math.nan
    try:
        return float(value) + 0.0  # -0.0 equals 0.0, so it must also pack like it
    except OverflowError:
        return math.nan


def _as_int(value: object) -> int | None:
    if type(value) is int:
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    number = _as_float(value)
    return int(number) if number.is_integer() else None


def real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    number = _as_float(value)
    if not (math.isfinite(number) and low <= number <= high):
        raise refusal(name, f"a finite number{_span(low, high)}", value)
    return number


def positive(name: str, value: object) -> float:
    number = _as_float(value)
    if not 0 < number < math.inf:
        raise refusal(name, "a finite number above 0", value)
    return number


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    number = _as_int(value)
    if number is None or not low <= number <= high:
        raise refusal(name, f"an integer{_span(low, high)}", value)
    if number.bit_length() > MAX_INTEGER_BITS:
        raise refusal(name, f"an integer of at most {MAX_INTEGER_BITS} bits", value)
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refusal(name, "true or false", value)
    return bool(value)


def switch(name: str, value: Any) -> bool:
    """An argument that turns something on or off. Text such as "no" would count as true."""
    if value is None or type(value) is bool:
        return bool(value)
    if not (hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0 and value in (0, 1)):
        raise refusal(name, "true or false", value)
    return bool(value)


def choice(name: str, value: object, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise refusal(name, "one of " + ", ".join(options), value)
    return options[options.index(value)]


def length_of(value: Any) -> float:
    """How many members an array or a collection has, without a look at them. 0 if it does not say."""
    try:
        return math.prod(value.shape) if hasattr(value, "shape") else len(value)
    except OverflowError:  # a range
        return math.inf
    except TypeError:
        return 0


def check_length(name: str, value: Any, what: str, most: int = MAX_ITEMS) -> None:
    if length_of(value) > most:
        raise ParameterError(name, f"{name} must hold at most {most} {what}")


def items(name: str, value: Any, what: str, most: int = MAX_ITEMS) -> tuple[Any, ...]:
    """The members of a list, set, array or other iterable of `what`."""
    check_length(name, value, what, most)
    if hasattr(value, "tolist"):  # NumPy, CuPy and PyTorch
        try:
            value = value.tolist()
        except RuntimeError as error:  # such as a tensor without data
            raise ParameterError(name, f"{name} cannot be read: {error}") from None
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise refusal(name, f"a list of {what}", value)
    members = tuple(itertools.islice(value, most + 1))
    check_length(name, members, what, most)
    return members


def token_id(name: str, value: object) -> int:
    number = _as_int(value)
    if number is None or not 0 <= number <= MAX_TOKEN_ID:
        raise ParameterError(name, f"{name} takes token ids from 0 to {MAX_TOKEN_ID}, not {brief(value)}")
    return number


def token_ids(name: str, value: object, most: int = MAX_ITEMS) -> tuple[int, ...]:
    return tuple(token_id(name, member) for member in items(name, value, "token ids", most))


def ordered_ids(name: str, value: object, most: int = MAX_ITEMS) -> tuple[int, ...]:
    if isinstance(value, set | frozenset) and len(value) > 1:
        raise refusal(name, "a list, since the order of its ids counts", value)
    return token_ids(name, value, most)


def id_lists(name: str, given: Iterable[object], longest: int, in_all: int) -> tuple[tuple[int, ...], ...]:
    """Every length is checked before any id."""
    lists, total = [], 0
    for each in given:
        ids = each if isinstance(each, list | tuple) else ordered_ids(name, each)
        if not 1 <= len(ids) <= longest:
            raise ParameterError(name, f"{name} takes lists of 1 to {longest} tokens, not {len(ids)}")
        total += len(ids)
        if total > in_all:
            raise ParameterError(name, f"{name} must hold at most {in_all} tokens in all")
        lists.append(ids)
    return tuple(token_ids(name, ids) for ids in lists)


def position(name: str, value: object, last: int) -> int:
    number = _as_int(value)
    if number is None or not 0 <= number <= last:
        raise ParameterError(name, f"{name} takes positions from 0 to {last}, not {brief(value)}")
    return number


def spelled_id(key: object) -> object:
    """The integer that a JSON object's key spells, else the key itself."""
    return int(key) if isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,30}", key) else key


def bias(name: str, value: object) -> float:
    number = _as_float(value)
    if not number < math.inf:
        raise ParameterError(name, f"{name} takes finite numbers, or -inf to ban, not {brief(value)}")
    return number


class _FrozenMapping(Mapping[int, _Value]):
    """Immutable, hashable, and in order of its keys."""

    __slots__ = ("_biases",)  # stored pickles have this name

    def __init__(self, members: Mapping[int, _Value]) -> None:
        self._biases = dict(sorted(members.items()))

    def __getitem__(self, key: int) -> _Value:
        return self._biases[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(tuple(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


class LogitBias(_FrozenMapping[float]):
    """`{token id: bias}`"""

    __slots__ = ()


class ForcedIds(_FrozenMapping[int]):
    """`{position: token id}`"""

    __slots__ = ()
