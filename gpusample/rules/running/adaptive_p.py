"""Adaptive-p favours tokens whose p is near a target, and moves that to steer the drawn ones' mean p."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from .. import exact
from ..exact import F, saturate
from ..fields import Field, fraction, optional
from ..row import Row
from ..stages import Ask, Stage, Step
from ..survivors import Attraction, Survivors, remoteness
from .declaration import RunningRule, Value, operands, value_of


def _check(settings: Any) -> None:
    if settings.adaptive_target is not None and settings.mirostat_tau is not None:
        raise ParameterError(
            "adaptive_target", "adaptive_target and mirostat_tau each decide the draw; give one of them"
        )


def _attract(survivors: Survivors, row: Row) -> Survivors:
    total, weight = value_of(row)
    goal = row["running_goal"]
    target = np.clip(saturate(goal + goal - saturate(total * exact.reciprocal(weight))), F(0), F(1))
    best_p = survivors.probabilities[0]
    # Any offset gives the same distribution. This one keeps the masses far above their rounding.
    nearest = best_p if len(survivors) == 1 or target >= best_p else target
    attraction = Attraction(exact.reciprocal(survivors.total), target, remoteness(nearest, target))
    return replace(survivors, attraction=attraction)


def _advance(row: Row, survivors: Survivors, drawn: int) -> Value:
    (total, weight), decay = value_of(row), row["running_rate"]
    p = replace(survivors, attraction=None).probabilities[drawn]
    return saturate(p + saturate(decay * total)), F(1) + saturate(decay * weight)


RULE = RunningRule(
    fields=(
        Field("adaptive_target", float | None, None, optional(fraction)),
        Field("adaptive_decay", float, 0.9, partial(values.real, low=0, high=0.99)),
    ),
    in_use=lambda settings: settings.adaptive_target is not None,
    operands=operands(
        first=lambda settings: (settings.adaptive_target or 0) / (1 - settings.adaptive_decay),
        second=lambda settings: 1 / (1 - settings.adaptive_decay),
        goal=lambda settings: settings.adaptive_target or 0,
        rate=lambda settings: settings.adaptive_decay,
    ),
    check=_check,
    stage=Stage(
        "adaptive_target",
        _attract,
        (Step(asks=Ask.COUNT | Ask.MASS), Step("adaptive_p_attract")),
        keeps_most=True,
        rare=True,
    ),
    advance=_advance,
)
