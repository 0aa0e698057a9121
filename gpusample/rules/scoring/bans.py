"""Bans: all but the allowed tokens, a bad word's last, one that would repeat an n-gram, and some at first."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_BAD_WORD_TOKENS, MAX_MATCH
from ..derivation import derived
from ..exact import HUGE, Floats
from ..fields import Field, as_count, optional
from ..row import Row
from ..score_rule import ByContext, ScoreRule, match_lengths


def _check_allowed(name: str, value: object) -> tuple[int, ...]:
    ids = values.token_ids(name, value)
    if not ids:
        raise ParameterError(name, f"{name} is empty, which allows nothing; pass None to allow every token")
    return ids


def _check_words(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    return values.id_lists(
        name, values.items(name, value, "lists of token ids"), MAX_MATCH, MAX_BAD_WORD_TOKENS
    )


class _Lists:
    """The settings' ids, ready for any number of draws."""

    def __init__(self, settings: Any) -> None:
        words = settings.bad_words_ids
        self.allowed = np.array(settings.allowed_token_ids or (), np.int64)
        self.always = np.array([word[0] for word in words if len(word) == 1], np.int64)
        self.endings = ByContext((word[:-1], word[-1]) for word in words if len(word) > 1)
        self.at_first = np.array(settings.begin_suppress_ids, np.int64)
        self.before_min_tokens = np.array(settings.min_tokens_ids, np.int64)


def _ban(scores: Floats, row: Row) -> None:
    settings, history, lists = row.settings, row.history, derived(row.settings, _Lists)
    if settings.allowed_token_ids is not None:
        columns = row.columns(lists.allowed)
        kept = scores[columns]
        scores.fill(-HUGE)
        scores[columns] = kept
    if settings.bad_words_ids:
        scores[row.columns(lists.always)] = scores[row.columns(lists.endings.due(history))] = -HUGE
    if row.position == 0:
        scores[row.columns(lists.at_first)] = -HUGE
    if row.position < settings.min_tokens:
        scores[row.columns(lists.before_min_tokens)] = -HUGE
    if settings.no_repeat_ngram_size:
        context = settings.no_repeat_ngram_size - 1
        scores[row.columns(history[match_lengths(history, context) >= context])] = -HUGE


_FIELDS = (
    Field("allowed_token_ids", Sequence[int] | None, None, optional(_check_allowed)),
    Field("bad_words_ids", Sequence[Sequence[int]], (), _check_words),
    Field("no_repeat_ngram_size", int, 0, partial(values.integer, low=0, high=MAX_MATCH)),
    Field("begin_suppress_ids", Sequence[int], (), values.token_ids),
    Field("min_tokens_ids", Sequence[int], (), values.token_ids),
)
RULE = ScoreRule(
    fields=_FIELDS,
    in_use=lambda settings: {field.name: getattr(settings, field.name) for field in _FIELDS},
    apply=_ban,
    operands={"ngram": as_count(lambda settings: settings.no_repeat_ngram_size)},
)
