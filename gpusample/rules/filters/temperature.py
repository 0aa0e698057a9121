"""Temperature keeps every token, and scales their scores from here on. 0 keeps only the first in rank."""

from dataclasses import replace
from typing import Any

import numpy as np

from .. import exact
from ..exact import F, saturate
from ..fields import Field, as_float, as_positive_float, not_negative
from ..row import Row
from ..stages import FIRST, Ask, Filter, Stage, Step
from ..survivors import Survivors

COLDEST = F(1e-37)  # the least dynamic temperature that has a reciprocal


def _fixed(survivors: Survivors, row: Row) -> Survivors:
    return replace(survivors, scale=row["scale"], temperature=row["temperature"])


def _from_entropy(survivors: Survivors, row: Row) -> Survivors:
    if len(survivors) == 1:
        return survivors
    entropy = exact.log(survivors.total) + survivors.mean_depth
    ratio = np.minimum(entropy * exact.reciprocal(exact.log(F(len(survivors)))), F(1))
    if ratio > 0:
        share = exact.exp(saturate(row["dynatemp_exponent"] * exact.log(ratio)))
    else:
        share = F(row["dynatemp_exponent"] == 0)
    chosen = saturate(row["dynatemp_low"] + saturate(row["dynatemp_span"] * share))
    if chosen == 0:
        return survivors.keep(1)
    chosen = np.maximum(chosen, COLDEST)
    return replace(survivors, scale=exact.reciprocal(chosen), temperature=chosen)


FIXED = Stage("temperature", _fixed, (Step("temperature_set"),), keeps_most=True)
DYNAMIC = Stage(
    "dynatemp",
    _from_entropy,
    (Step(asks=Ask.COUNT | Ask.MASS | Ask.DEPTH), Step("temperature_from_entropy", Ask.CUT)),
    keeps_most=True,
)


def _choose(settings: Any) -> Stage | None:
    if settings.dynatemp_range:
        return DYNAMIC
    return {0: FIRST, 1: None}.get(settings.temperature, FIXED)


def _lowest(settings: Any) -> float:
    return float(max(0.0, settings.temperature - settings.dynatemp_range))


def _span(settings: Any) -> float:
    """A tiny one must not round to 0, which would be greedy."""
    return float(max(settings.temperature + settings.dynatemp_range - _lowest(settings), float(COLDEST)))


FILTER = Filter(
    place=10,
    fields=(
        Field("temperature", float, 1.0, not_negative),
        Field("dynatemp_range", float, 0.0, not_negative),
        Field("dynatemp_exponent", float, 1.0, not_negative),
    ),
    operands={
        "scale": as_positive_float(lambda settings: 1 / (settings.temperature or 1.0)),
        "temperature": as_positive_float(lambda settings: settings.temperature or 1.0),
        "dynatemp_low": as_float(_lowest),
        "dynatemp_span": as_float(_span),
        "dynatemp_exponent": as_float(lambda settings: settings.dynatemp_exponent),
    },
    stages=(FIXED, DYNAMIC, FIRST),
    choose=_choose,
)
