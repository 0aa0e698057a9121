"""DRY penalises a token that would prolong a repeat, the more the longer the repeat is."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...inputs import values
from ...limits import MAX_MATCH, MAX_SEQUENCE_TOKENS
from .. import exact
from ..derivation import derived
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


class _Breakers:
    def __init__(self, settings: Any) -> None:
        self.single, self._sequences = breakers_of(settings)
        self._lengths: dict[int, set[int]] = {}  # of the sequences that end in each token
        for ids in self._sequences:
            self._lengths.setdefault(ids[-1], set()).add(len(ids))

    def unbroken(self, history: Any) -> int:
        """How many tokens follow the last breaker, up to the longest match."""
        end = tuple(history[-2 * MAX_MATCH :].tolist())
        for back, token in enumerate(end[::-1][:MAX_MATCH]):
            if token in self.single:
                return back
            for length in self._lengths.get(token, ()):
                if end[: len(end) - back][-length:] in self._sequences:
                    return back
        return min(len(end), MAX_MATCH)


def _penalise(scores: Floats, row: Row) -> None:
    history, breakers = row.history[-row["dry_window"] :], derived(row.settings, _Breakers)
    lengths = match_lengths(history, breakers.unbroken(history))
    places = np.flatnonzero(lengths >= row["dry_allowed"])
    places = places[np.argsort(-lengths[places])]
    tokens, first = np.unique(history[places], return_index=True)  # where each has its longest
    columns = tokens.astype(np.int64) - row.vocab_start
    breaks = np.array([token in breakers.single for token in tokens.tolist()], bool)
    counted = ~breaks & (columns >= 0) & (columns < len(scores))
    columns, longest = columns[counted], lengths[places[first[counted]]]
    growth = exact.exp2((longest - row["dry_allowed"]).astype(F) * row["log2_dry_base"])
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
