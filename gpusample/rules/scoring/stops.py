"""Stop tokens, which `min_tokens` bans at first, unless nothing else is allowed."""

from collections.abc import Sequence

from ...inputs import values
from ..exact import HUGE, Floats
from ..fields import Field, as_count, count
from ..row import Row
from ..score_rule import ScoreRule


def _hold_back(scores: Floats, row: Row) -> None:
    if row.position < row["min_tokens"]:
        stops = row.columns(row.settings.stop_token_ids)
        held, scores[stops] = scores[stops], -HUGE
        if scores.max() == -HUGE:
            scores[stops] = held


RULE = ScoreRule(
    fields=(Field("stop_token_ids", Sequence[int], (), values.token_ids), Field("min_tokens", int, 0, count)),
    in_use=lambda settings: {"min_tokens": settings.min_tokens and settings.stop_token_ids},
    apply=_hold_back,
    operands={"min_tokens": as_count(lambda settings: settings.min_tokens, 2**32 - 1)},
)
