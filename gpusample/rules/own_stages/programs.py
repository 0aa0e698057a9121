"""A traced stage, its checks, and its stored form."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_OWN_STAGES, MAX_PROGRAM
from ..fields import finite


class Operation(IntEnum):
    """Stored programs spell these in lower case. The first are what a stage may read."""

    COUNT = 0
    BEST_SCORE = auto()
    BEST_P = auto()
    ENTROPY = auto()
    MEAN_SCORE = auto()
    STD_SCORE = auto()
    POSITION = auto()
    CONSTANT = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    WHERE = auto()

    @property
    def arity(self) -> int:
        return (self > Operation.CONSTANT) + (self >= Operation.ADD) + (self is Operation.WHERE)


class Outcome(IntEnum):
    """What a stage does with its program's last value."""

    WITH_P_AT_LEAST = 0
    WITH_SCORE_AT_LEAST = auto()
    FIRST = auto()
    WITH_MASS = auto()
    AT_TEMPERATURE = auto()


# An operation's name, then the indices of earlier instructions; or "constant" and its value.
Instruction = tuple[Any, ...]
_OPERATIONS = {operation.name.lower(): operation for operation in Operation}
_OUTCOMES = {outcome.name.lower(): outcome for outcome in Outcome}


def _refusal(problem: str) -> ParameterError:
    return ParameterError("stages", f"stages: {problem}")


def constant(value: Any) -> Instruction:
    """NaN is spelled "nan", which equals itself and is valid JSON."""
    number = math.nan if isinstance(value, str) and value == "nan" else value
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, int | float):
        raise _refusal(f"a stage computes with numbers, not {values.brief(value)}")
    return "constant", "nan" if number != number else float(finite(max(-1e38, min(number, 1e38)))) + 0.0


def _instruction(index: int, given: Any) -> Instruction:
    name, *operands = values.items("stages", given, "an operation and its operands") or (None,)
    operation = _OPERATIONS[values.choice("stages", name, tuple(_OPERATIONS))]
    if len(operands) != (1 if operation is Operation.CONSTANT else operation.arity):
        raise _refusal(f"{name} cannot take {len(operands)} operands")
    if operation is Operation.CONSTANT:
        return constant(operands[0])
    return name, *(values.integer("stages", operand, 0, index - 1) for operand in operands)


@dataclass(frozen=True)
class OwnStage:
    """A stage with its arguments, for `SamplingParams(stages=...)`. A function under `@stage` returns one."""

    name: str
    program: tuple[Instruction, ...]
    outcome: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w{1,64}", self.name):
            raise _refusal(
                f"a name has 1 to 64 letters, digits or underscores, unlike {values.brief(self.name)}"
            )
        values.choice("stages", self.outcome, tuple(_OUTCOMES))
        program = values.items("stages", self.program, "instructions")
        if not 1 <= len(program) <= MAX_PROGRAM:
            raise _refusal(
                f"{self.name} has {len(program)} operations, and a stage takes 1 to {MAX_PROGRAM}; "
                "work out in Python what does not depend on the survivors, or make two stages"
            )
        object.__setattr__(self, "program", tuple(map(_instruction, range(len(program)), program)))

    def __repr__(self) -> str:
        return f"<stage {self.name}: {self.outcome} of {len(self.program)} operations>"

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "program": [list(each) for each in self.program], "outcome": self.outcome}


def decoded(stage: OwnStage) -> tuple[list[tuple[Operation, list[Any]]], Outcome]:
    return [(_OPERATIONS[name], operands) for name, *operands in stage.program], _OUTCOMES[stage.outcome]


def _own_stage(given: Any) -> OwnStage:
    if isinstance(given, OwnStage):
        return given
    if callable(given):
        raise _refusal("put the function under @gpusample.stage, and call it with its arguments")
    if not isinstance(given, Mapping) or set(given) != {"name", "program", "outcome"}:
        raise _refusal(f"{values.brief(given)} is neither a stage nor its name, program and outcome")
    return OwnStage(**given)


def check_stages(name: str, value: object, taken: Container[str]) -> tuple[OwnStage, ...]:
    stages = tuple(map(_own_stage, values.items(name, value, "stages", MAX_OWN_STAGES)))
    for stage in stages:
        if stage.name in taken:
            raise _refusal(f"{stage.name} is the name of a built-in stage or parameter; rename the function")
    if len({stage.name for stage in stages}) < len(stages):
        raise _refusal("two have one name; to use a function twice, pass stage(function, name=...)")
    return stages
