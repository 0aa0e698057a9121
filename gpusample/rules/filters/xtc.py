"""XTC sometimes drops the tokens whose p reaches a threshold, all but the last of them in rank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...inputs import values
from .. import noise
from ..fields import Field, as_float, fraction
from ..row import Row
from ..stages import Ask, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    if not noise.coin(row.seed, row.position, noise.Stream.XTC) < row["xtc_probability"]:
        return survivors
    dropped = survivors.count_weighing(row["xtc_threshold"] * survivors.total) - 1
    if dropped < 1 or len(survivors) - dropped < row["min_keep"]:
        return survivors
    if np.isin(survivors.columns[:dropped], row.columns(row.settings.xtc_protected_ids)).any():
        return survivors
    return survivors.keep(len(survivors), start=dropped)


STAGE = Stage(
    "xtc",
    _keep,
    (
        Step("xtc_toss", Ask.COUNT | Ask.MASS),
        Step("xtc_count_leaders", Ask.COUNT | Ask.PROPOSED),
        Step("xtc_find_last_leader", Ask.CUT),
        Step("xtc_drop_leaders"),
    ),
    may_drop_best=True,
    keeps_most=True,
)
SPARING = replace(
    STAGE,
    steps=(
        *STAGE.steps[:-1],
        Step("xtc_count_protected", Ask.COUNT | Ask.PROPOSED | Ask.PROTECTED),
        Step("xtc_drop_unless_protected"),
    ),
    rare=True,
)


def _choose(settings: Any) -> Stage | None:
    return None if not settings.xtc_probability else SPARING if settings.xtc_protected_ids else STAGE


FILTER = Filter(
    place=90,
    fields=(
        Field("xtc_probability", float, 0.0, fraction),
        Field("xtc_threshold", float, 0.1, fraction),
        Field("xtc_protected_ids", Sequence[int], (), values.token_ids),
    ),
    operands={
        "xtc_probability": as_float(lambda settings: settings.xtc_probability),
        "xtc_threshold": as_float(lambda settings: settings.xtc_threshold),
    },
    stages=(STAGE, SPARING),
    choose=_choose,
)
