"""Top-H keeps the longest prefix of the first 100 whose share of their entropy is at most `top_h`."""

import math

import numpy as np

from .. import exact
from ..fields import Field, as_count, fraction, optional
from ..row import Row
from ..stages import Ask, Filter, Stage, Step
from ..survivors import Survivors

CONSIDERED = 100  # as in transformers
_WHOLE = 2**32 - 1


def _keep(survivors: Survivors, row: Row) -> Survivors:
    first = survivors.keep(CONSIDERED)
    if row["top_h"] == _WHOLE:
        return first
    surprisals = exact.log(first.total) - first.z
    through = np.cumsum(exact.fixed(first.weights * surprisals))
    entropy = int(through[-1])  # times the total weight
    too_much = min((entropy * row["top_h"] >> 32) + 1, entropy)
    return first.keep(max(int(np.searchsorted(through, too_much)), 1))


STAGE = Stage(
    "top_h",
    _keep,
    (
        Step("top_h_consider", Ask.CUT),
        Step("top_h_weigh", Ask.MASS),
        Step("top_h_measure", Ask.MASS | Ask.DEPTH),
        Step("top_h_cut", Ask.CUT),
        Step("top_h_stop_short", Ask.CUT | Ask.WIDEN),
    ),
    at_most=lambda _: CONSIDERED,
)
FILTER = Filter(
    place=15,
    fields=(Field("top_h", float | None, None, optional(fraction)),),
    # Rounded up, so that 0.6 of five equal tokens is three of them.
    operands={
        "top_h": as_count(lambda settings: math.ceil((settings.top_h or 0) * 2**32), _WHOLE),
    },
    stages=(STAGE,),
    choose=lambda settings: None if settings.top_h is None else STAGE,
    examples=(
        *({"top_h": share} for share in (0, 0.05, 0.4, 0.8, 0.999, 1)),
        {"top_h": 0.6, "temperature": 2.5, "top_k": 20, "top_p": 0.9},
        {"top_h": 0.9, "temperature": 0.01},
        {"top_h": 0.7, "temperature": 3, "order": ["top_h"]},
        {"top_h": 0.5, "top_k": 30, "order": ["top_k"]},
        {"top_h": 0.5, "top_p": 0.99, "order": ["top_p"]},
        {"top_h": 0.7, "typical_p": 0.5, "order": ["typical_p"]},
    ),
)
