"""Rounds scores to bfloat16, ties to even."""

import numpy as np

from ...inputs import values
from ..exact import F, Floats
from ..fields import Field
from ..row import Row
from ..score_rule import ScoreRule, change


def _round(scores: Floats, _: Row) -> None:
    bits = scores.view(np.uint32)
    change(scores, slice(None), ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F))


RULE = ScoreRule(
    fields=(Field("round_bf16", bool, False, values.flag),),
    in_use=lambda settings: {"round_bf16": settings.round_bf16},
    apply=_round,
)
