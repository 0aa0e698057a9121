"""What a program computes, and what its stage keeps. templates/lib/queries/programs mirrors it.

Values are finite or NaN, and NaN is only ever tested for, so no device's handling of either counts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import exact
from ..exact import F, Floats, saturate
from ..filters import temperature, top_n_sigma
from ..row import Row
from ..stages import KEEP_ONE_OR_MIN, Ask, Stage, Step
from ..survivors import Survivors, count_to_reach
from .programs import Operation, Outcome, OwnStage, decoded

LEAST_DIVISOR, LEAST_SQUARE = F(1e-37), F(1e-30)
MOST_KEPT = F(1 << 22)
JUST_BELOW = F(1 - 2**-21)  # so that an exact tie is decided as if nothing were rounded
_NAN = F(np.nan)


def _divide(a: Floats, b: Floats) -> Floats:
    if b == 0:
        return _NAN if a == 0 else np.copysign(exact.LARGEST_SCORE, a)
    inverse = np.copysign(exact.reciprocal(np.maximum(np.abs(b), LEAST_DIVISOR)), b)
    rough = saturate(a * inverse)
    return rough + saturate(saturate(a - saturate(rough * b)) * inverse)  # so that 9 / 3 is 3


_FUNCTIONS: dict[Operation, Callable[..., Floats]] = {
    Operation.EXP: exact.exp,
    Operation.LOG: lambda a: _NAN if a < 0 else exact.log(a),
    Operation.SQRT: lambda a: _NAN if a < 0 else F(0) if a < LEAST_SQUARE else exact.sqrt(a),
    Operation.ADD: np.add,
    Operation.SUBTRACT: np.subtract,
    Operation.MULTIPLY: np.multiply,
    Operation.DIVIDE: _divide,
    Operation.MINIMUM: np.minimum,
    Operation.MAXIMUM: np.maximum,
    Operation.LESS: np.less,
    Operation.LESS_EQUAL: np.less_equal,
    Operation.EQUAL: np.equal,
}
_READINGS: dict[Operation, Callable[[Survivors, Row], Floats]] = {
    Operation.COUNT: lambda survivors, _: F(len(survivors)),
    Operation.BEST_SCORE: lambda survivors, _: survivors.scores[0],
    Operation.BEST_P: lambda survivors, _: exact.reciprocal(survivors.total),
    Operation.ENTROPY: lambda survivors, _: exact.log(survivors.total) + survivors.mean_depth,
    Operation.MEAN_SCORE: lambda survivors, _: survivors.scores[0] - top_n_sigma.spread(survivors.scores)[0],
    Operation.STD_SCORE: lambda survivors, _: top_n_sigma.spread(survivors.scores)[1],
    Operation.POSITION: lambda _, row: exact.to_float(row.position),
}


def _value(stage: OwnStage, survivors: Survivors, row: Row) -> Floats:
    computed: list[Any] = []
    for operation, operands in decoded(stage)[0]:
        if operation is Operation.CONSTANT:
            value = F(operands[0])
        elif operation in _READINGS:
            value = _READINGS[operation](survivors, row)
        elif operation is Operation.WHERE:
            condition, chosen, other = (computed[index] for index in operands)
            value = _NAN if np.isnan(condition) else chosen if condition else other
        else:
            given = [computed[index] for index in operands]
            value = _NAN if np.isnan(given).any() else _FUNCTIONS[operation](*given)
        computed.append(F(saturate(F(value))))
    return computed[-1]


def _apply(stage: OwnStage, survivors: Survivors, row: Row) -> Survivors:
    value, outcome, count = _value(stage, survivors, row), decoded(stage)[1], len(survivors)
    if np.isnan(value):
        return survivors
    if outcome is Outcome.WITH_P_AT_LEAST:
        count = survivors.count_weighing(value * survivors.total * JUST_BELOW)
    elif outcome is Outcome.WITH_SCORE_AT_LEAST:
        count = int(np.count_nonzero(survivors.scores >= value))
    elif outcome is Outcome.FIRST:
        count = int(np.clip(value, 1, MOST_KEPT))
    elif outcome is Outcome.WITH_MASS:
        count = (
            count_to_reach(survivors.masses, int(max(value, 0) * JUST_BELOW * F(2**32)))
            if value < 1
            else count
        )
    elif value <= 0:
        count = 1
    else:
        chosen = np.maximum(value, temperature.COLDEST)
        survivors = replace(survivors, scale=exact.reciprocal(chosen), temperature=chosen)
    return survivors.keep(max(count, row["min_keep"]))


_TOTALS = Ask.COUNT | Ask.MASS | Ask.DEPTH
_DECIDING = (Step("run_program", Ask.CUT), KEEP_ONE_OR_MIN)
# Programs are data, so kernels know just two kinds of stage. The second has the scores' mean and deviation.
PLAIN = Stage("own", lambda survivors, _: survivors, (Step(asks=_TOTALS), *_DECIDING), rare=True)
WITH_SPREAD = replace(PLAIN, steps=(*top_n_sigma.STAGE.steps[:2], Step("note_spread", _TOTALS), *_DECIDING))


def stage_of(own: OwnStage) -> Stage:
    spread = any(operation in (Operation.MEAN_SCORE, Operation.STD_SCORE) for operation, _ in decoded(own)[0])
    return replace(WITH_SPREAD if spread else PLAIN, name=own.name, reference=partial(_apply, own))
