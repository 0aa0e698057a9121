"""DRY penalises a token that would prolong a repeat, the more the longer the repeat is."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...inputs import values
from ...limits import MAX_MATCH
from .. import exact
from ..exact import LARGEST_FLOAT, F, Floats, saturate
from ..fields import Field, as_count, as_float, count, not_negative, optional
from ..row import Row
from ..score_rule import ScoreRule, change, match_lengths


def _penalise(scores: Floats, row: Row) -> None:
    history = row.history[-row["dry_window"] :]
    breaks = np.isin(history, row.settings.dry_breaker_ids)
    unbroken = int(np.argmax(np.append(breaks[::-1][:MAX_MATCH], True)))
    lengths = match_lengths(history, unbroken)
    columns = history.astype(np.int64) - row.vocab_start
    counted = (lengths >= row["dry_allowed"]) & ~breaks & (columns >= 0) & (columns < len(scores))
    longest = np.zeros(len(scores), np.int32)
    np.maximum.at(longest, columns[counted], lengths[counted])
    columns = np.flatnonzero(longest)
    growth = exact.exp2((longest[columns] - row["dry_allowed"]).astype(F) * row["log2_dry_base"])
    change(scores, columns, scores[columns] - saturate(row["dry_multiplier"] * growth, LARGEST_FLOAT))


RULE = ScoreRule(
    fields=(
        Field("dry_multiplier", float, 0.0, not_negative),
        Field("dry_base", float, 1.75, partial(values.real, low=1)),
        Field("dry_allowed_length", int, 2, partial(values.integer, low=1)),
        Field("dry_window", int | None, None, optional(count)),
        Field("dry_breaker_ids", Sequence[int], (), values.token_ids),
    ),
    in_use=lambda settings: {"dry_multiplier": settings.dry_multiplier > 0 and settings.dry_window != 0},
    apply=_penalise,
    operands={
        "dry_multiplier": as_float(lambda settings: settings.dry_multiplier),
        "log2_dry_base": as_float(lambda settings: math.log2(settings.dry_base)),
        "dry_allowed": as_count(lambda settings: settings.dry_allowed_length, MAX_MATCH + 1),
        "dry_window": as_count(lambda settings: settings.dry_window),
    },
)
