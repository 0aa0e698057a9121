"""Classifier-free guidance moves each logit away from the call's unconditional one."""

import numpy as np

from ...inputs import values
from ..exact import HUGE, LARGEST_FLOAT, Floats, sanitize, saturate
from ..fields import Field, as_float
from ..row import Row
from ..score_rule import ScoreRule, change


def _guide(scores: Floats, row: Row) -> None:
    unconditional = sanitize(row.unconditional)
    known = np.abs(unconditional) < HUGE
    gap = saturate(scores[known] - unconditional[known], LARGEST_FLOAT)
    change(scores, known, unconditional[known] + saturate(row["guidance"] * gap, LARGEST_FLOAT))


RULE = ScoreRule(
    fields=(Field("guidance_scale", float, 1.0, values.real),),
    in_use=lambda settings: {"guidance_scale": settings.guidance_scale != 1},
    apply=_guide,
    operands={"guidance": as_float(lambda settings: settings.guidance_scale)},
)
