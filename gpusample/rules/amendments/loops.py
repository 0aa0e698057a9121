"""Flags the token with which the accepted tokens end in one block, repeated."""

from functools import partial
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_LOOP_COUNT, MAX_MATCH
from ..fields import Field, as_count
from ..row import Row
from ..rule import Rule


def _check(settings: Any) -> None:
    if settings.loop_min_period > settings.loop_max_period > 0:
        raise ParameterError("loop_min_period", "loop_min_period must not be above loop_max_period")


def closes_a_loop(row: Row, token: int) -> bool:
    settings = row.settings
    if not settings.loop_max_period or row.position + 1 < settings.min_tokens:
        return False
    accepted, count = np.append(row.history[max(row.prompt_length, 0) :], token), settings.loop_count
    periods = range(settings.loop_min_period, min(settings.loop_max_period, len(accepted) // count) + 1)
    return any(
        accepted[-1 - period] == token
        and np.array_equal(accepted[-period * count : -period], accepted[-period * (count - 1) :])
        for period in periods
    )


RULE = Rule(
    fields=(
        Field("loop_max_period", int, 0, partial(values.integer, low=0, high=MAX_MATCH)),
        Field("loop_min_period", int, 1, partial(values.integer, low=1, high=MAX_MATCH)),
        Field("loop_count", int, 3, partial(values.integer, low=2, high=MAX_LOOP_COUNT)),
    ),
    in_use=lambda settings: settings.loop_max_period,
    operands={
        "loop_max_period": as_count(lambda settings: settings.loop_max_period),
        "loop_min_period": as_count(lambda settings: settings.loop_min_period),
        "loop_count": as_count(lambda settings: settings.loop_count),
        "loop_min_tokens": as_count(lambda settings: settings.min_tokens),
    },
    check=_check,
)
