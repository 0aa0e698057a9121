"""DRY penalises a token that would prolong a repeat, the more the longer the repeat is."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...inputs import values
from ...limits import MAX_MATCH, MAX_SEQUENCE_TOKENS
from .. import exact
from ..exact import LARGEST_FLOAT, F, Floats, saturate
from ..fields import Field, as_count, as_float, count, not_negative, optional
from ..row import Row
from ..score_rule import ScoreRule, change, match_lengths


def _check_sequences(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    return values.id_lists(
        name, values.items(name, value, "lists of token ids"), MAX_MATCH, MAX_SEQUENCE_TOKENS
    )


def breakers_of(settings: Any) -> tuple[set[int], set[tuple[int, ...]]]:
    """Those of one token, and those of several."""
    sequences = settings.dry_breaker_sequences
    single = {*settings.dry_breaker_ids, *(ids[0] for ids in sequences if len(ids) == 1)}
    return single, {ids for ids in sequences if len(ids) > 1}


def _since_a_sequence(history: Any, sequences: set[tuple[int, ...]], most: int) -> int:
    end, lengths = tuple(history[-2 * MAX_MATCH :].tolist()), set(map(len, sequences))
    for back in range(most if sequences else 0):
        if any(end[: len(end) - back][-length:] in sequences for length in lengths):
            return back
    return most


def _penalise(scores: Floats, row: Row) -> None:
    history = row.history[-row["dry_window"] :]
    single, sequences = breakers_of(row.settings)
    breaks = np.isin(history, list(single))
    unbroken = int(np.argmax(np.append(breaks[::-1][:MAX_MATCH], True)))
    lengths = match_lengths(history, _since_a_sequence(history, sequences, unbroken))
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
        Field("dry_breaker_sequences", Sequence[Sequence[int]], (), _check_sequences),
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
