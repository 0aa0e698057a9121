"""Runs a user's function once, on stand-ins that note what it computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec

from ..errors import ParameterError
from .declared import FIELD_CHECKS
from .own_stages.programs import Instruction, OwnStage, constant

_Arguments = ParamSpec("_Arguments")


def _applied(name: str, *operands: Traced | float) -> Traced:
    return Traced((name,), tuple(map(_traced, operands)))


def _traced(value: Traced | float) -> Traced:
    return value if isinstance(value, Traced) else Traced(constant(value))


def _operator(name: str, swapped: bool = False) -> Callable[[Traced, Traced | float], Traced]:
    return lambda own, other: _applied(name, other, own) if swapped else _applied(name, own, other)


def _no_number() -> ParameterError:
    return ParameterError(
        "stages",
        "what a stage reads from the survivors is no Python number; use + - * /, comparisons, "
        "and survivors.exp, .log, .sqrt, .minimum, .maximum and .where",
    )


class Traced:
    """A number that is known only at each step. A comparison gives 1 or 0."""

    __array_ufunc__ = None  # so that a NumPy number on the left gives way

    def __init__(self, head: Instruction, operands: tuple[Traced, ...] = ()) -> None:
        self.head, self.operands = head, operands

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__ = _operator("equal")  # type: ignore[assignment]

    def __ne__(self, other: Any) -> Any:
        return 1 - _applied("equal", self, other)

    def __neg__(self) -> Traced:
        return 0 - self

    def __abs__(self) -> Traced:
        return _applied("maximum", self, -self)

    def __bool__(self) -> NoReturn:
        raise ParameterError(
            "stages",
            "a stage cannot branch in Python on what it reads from the survivors; in place of if, and, or, "
            "min and max, use survivors.where, survivors.minimum and survivors.maximum",
        )

    def __float__(self, *_: object) -> NoReturn:
        raise _no_number()

    __int__ = __index__ = __round__ = __pow__ = __rpow__ = __float__
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __and__ = __or__ = __float__


class Decision(NamedTuple):
    outcome: str
    value: Traced


def _function(name: str, arity: int) -> Any:
    def function(*operands: Traced | float) -> Traced:
        if len(operands) != arity:
            raise ParameterError("stages", f"survivors.{name} takes {arity} values, not {len(operands)}")
        return _applied(name, *operands)

    return staticmethod(function)


def _decision(outcome: str) -> Any:
    return staticmethod(lambda value: Decision(outcome, _traced(value)))


class TracedSurvivors:
    """A stage's first argument. docs/own-stages.md describes it."""

    __slots__ = ()
    count, position = Traced(("count",)), Traced(("position",))
    best_p, entropy = Traced(("best_p",)), Traced(("entropy",))
    best_score, mean_score, std_score = (
        Traced(("best_score",)),
        Traced(("mean_score",)),
        Traced(("std_score",)),
    )

    exp, log, sqrt = _function("exp", 1), _function("log", 1), _function("sqrt", 1)
    minimum, maximum, where = _function("minimum", 2), _function("maximum", 2), _function("where", 3)

    with_p_at_least, with_score_at_least = _decision("with_p_at_least"), _decision("with_score_at_least")
    first, with_mass, at_temperature = _decision("first"), _decision("with_mass"), _decision("at_temperature")


def _instructions(result: Traced) -> tuple[Instruction, ...]:
    """Operands come first, and what occurs twice is computed once."""
    program: dict[Instruction, int] = {}
    places: dict[int, int] = {}  # by the id of a value, since == is taken
    waiting = [result]
    while waiting:
        value = waiting[-1]
        if missing := [operand for operand in value.operands if id(operand) not in places]:
            waiting += reversed(missing)
            continue
        instruction = (*value.head, *(places[id(operand)] for operand in value.operands))
        places[id(waiting.pop())] = program.setdefault(instruction, len(program))
    return tuple(program)


def stage(
    function: Callable[Concatenate[Any, _Arguments], Any], *, name: str | None = None
) -> Callable[_Arguments, OwnStage]:
    """Turns `function(survivors, ...)` into a stage. Call it with the other arguments, for `stages=`.

    `name`, by default the function's, is how `order` refers to it.
    """
    if not callable(function):
        raise ParameterError("stages", f"stage takes a function, not {type(function).__name__}")
    own_name = getattr(function, "__name__", "") if name is None else name
    stand_in = OwnStage(own_name, (constant(1),), "first")
    FIELD_CHECKS["stages"]("stages", [stand_in])  # refuses a bad name at once

    @wraps(function)
    def traced(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> OwnStage:
        try:
            decision = function(TracedSurvivors(), *arguments, **keywords)
        except TypeError as error:
            if repr(Traced.__name__) not in str(error):
                raise
            raise _no_number() from error
        if not isinstance(decision, Decision):
            raise ParameterError(
                "stages",
                f"{own_name} must return survivors.with_p_at_least(x), .with_score_at_least(x), .first(k), "
                f".with_mass(p) or .at_temperature(t), not {type(decision).__name__}",
            )
        return OwnStage(own_name, _instructions(decision.value), decision.outcome)

    return traced
