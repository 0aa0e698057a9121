"""Bans: all but the allowed tokens, a bad word's last, one that would repeat an n-gram, and some at first."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_BAD_WORD_TOKENS, MAX_MATCH
from ..exact import HUGE, Floats
from ..fields import Field, as_count, optional
from ..row import Row
from ..score_rule import ScoreRule, match_lengths


def _check_allowed(name: str, value: object) -> tuple[int, ...]:
    ids = values.token_ids(name, value)
    if not ids:
        raise ParameterError(name, f"{name} is empty, which allows nothing; pass None to allow every token")
    return ids


def _check_words(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    return values.id_lists(
        name, values.items(name, value, "lists of token ids"), MAX_MATCH, MAX_BAD_WORD_TOKENS
    )


def _ban(scores: Floats, row: Row) -> None:
    settings, history = row.settings, row.history
    if settings.allowed_token_ids is not None:
        banned = np.ones(len(scores), bool)
        banned[row.columns(settings.allowed_token_ids)] = False
        scores[banned] = -HUGE
    if settings.bad_words_ids:
        end = tuple(history[-MAX_MATCH:].tolist())
        due = [
            word[-1] for word in settings.bad_words_ids if len(word) == 1 or end[1 - len(word) :] == word[:-1]
        ]
        scores[row.columns(due)] = -HUGE
    if row.position == 0:
        scores[row.columns(settings.begin_suppress_ids)] = -HUGE
    if row.position < settings.min_tokens:
        scores[row.columns(settings.min_tokens_ids)] = -HUGE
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
