"""Top-n-sigma keeps the scores within n population standard deviations of the best."""

import numpy as np

from .. import exact
from ..exact import F, Floats, saturate
from ..fields import Field, as_float, not_negative
from ..row import Row
from ..stages import SPREAD_BITS, Ask, Filter, Stage, Step
from ..survivors import Survivors

# The deviation is computed to about this precision; a token exactly on the threshold must stay.
_SLACK = 1 + 2**-19


def spread(scores: Floats) -> tuple[Floats, Floats]:
    """The mean distance from the best, and the deviation, of descending scores, from integer sums."""
    gaps = saturate(scores[0] - scores)
    if gaps[-1] == 0:
        return F(0), F(0)
    power = min(SPREAD_BITS - 1 - ((int(exact.bits_of(gaps[-1])) >> 23) - 127), 126)
    steps = (saturate(gaps * F(2.0**power)) + F(0.5)).astype(np.int64)
    per_token = exact.reciprocal(F(len(scores)))
    mean_steps, unit = exact.to_float(steps.sum()) * per_token, F(2.0**-power)
    steps -= int(mean_steps)
    mean = F(steps.sum()) * per_token
    variance = exact.to_float(np.dot(steps, steps)) * per_token - mean * mean
    return saturate(mean_steps * unit), saturate(exact.sqrt(variance) * unit) if variance > 0 else F(0)


def _keep(survivors: Survivors, row: Row) -> Survivors:
    return survivors.keep(survivors.count_within(saturate(-row["sigmas"] * spread(survivors.scores)[1])))


STAGE = Stage(
    "top_n_sigma",
    _keep,
    (Step(asks=Ask.ENDS), Step("keep_measured", Ask.COUNT | Ask.SPREAD), Step("top_n_sigma_end")),
)
FILTER = Filter(
    place=20,
    fields=(Field("top_n_sigma", float, 0.0, not_negative),),
    operands={"sigmas": as_float(lambda settings: settings.top_n_sigma * _SLACK)},
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.top_n_sigma > 0 else None,
)
