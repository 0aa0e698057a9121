"""Adds a bias to the listed tokens, always or after certain others. -inf is a ban."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_MATCH, MAX_SAME_ENDING, MAX_SAME_ENDING_TOKENS, MAX_SEQUENCE_TOKENS
from ..derivation import derived
from ..exact import HUGE, F, Floats
from ..fields import Field, finite, optional
from ..row import Row
from ..score_rule import ByContext, ScoreRule, change


def _check(name: str, value: object) -> values.LogitBias | None:
    if not isinstance(value, Mapping):
        raise values.refusal(name, "a mapping from token id to bias", value)
    values.check_length(name, value, "biases")
    biases = {values.token_id(name, token): values.bias(name, bias) for token, bias in value.items()}
    return values.LogitBias(biases) if biases else None


def _check_sequences(name: str, value: object) -> tuple[tuple[tuple[int, ...], float], ...]:
    pairs = values.items(name, value.items() if isinstance(value, Mapping) else value, "(ids, bias) pairs")
    if bad := [pair for pair in pairs if not isinstance(pair, list | tuple) or len(pair) != 2][:1]:
        raise ParameterError(name, f"{name} takes (ids, bias) pairs, not {values.brief(bad[0])}")
    sequences = values.id_lists(name, (ids for ids, _ in pairs), MAX_MATCH, MAX_SEQUENCE_TOKENS)
    for what, most, endings in (
        ("sequences", MAX_SAME_ENDING, (ids[-1] for ids in sequences)),
        ("tokens in sequences", MAX_SAME_ENDING_TOKENS, (ids[-1] for ids in sequences for _ in ids)),
    ):
        for token, count in Counter(endings).most_common(1):
            if count > most:
                raise ParameterError(
                    name, f"{name} has {count} {what} that end in {token}; the limit is {most}"
                )
    return tuple((ids, values.bias(name, bias)) for ids, (_, bias) in zip(sequences, pairs, strict=True))


def _by_token(settings: Any) -> dict[int, dict[tuple[int, ...], list[float]]]:
    """For each biased token, and each context that it needs, the biases."""
    given = [
        *(((token,), bias) for token, bias in (settings.logit_bias or {}).items()),
        *settings.sequence_bias,
    ]
    biases: dict[int, dict[tuple[int, ...], list[float]]] = {}
    for ids, bias in given:
        biases.setdefault(ids[-1], {}).setdefault(ids[:-1], []).append(bias)
    return biases


def _sum(contexts: Mapping[tuple[int, ...], list[float]], end: tuple[int, ...]) -> Any:
    """Of the biases that apply after these tokens. It is rounded once, so their order is free."""
    due = [bias for at in range(len(end) + 1) for bias in contexts.get(end[at:], ())]
    return F(-np.inf) if -np.inf in due else finite(math.fsum(map(float, map(finite, due))))


def biases_by_context(settings: Any) -> dict[int, list[tuple[tuple[int, ...], Any]]]:
    """For each biased token, its whole float32 bias after each context. The longest that fits is the one."""
    return {
        token: [(end, _sum(contexts, end)) for end in sorted({*contexts, ()}, key=len, reverse=True)]
        for token, contexts in _by_token(settings).items()
    }


class _Table:
    """The biased tokens, their biases where no context fits, and (place, bias) for each context."""

    def __init__(self, settings: Any) -> None:
        by_token = biases_by_context(settings)
        self.tokens = np.array(list(by_token), np.int64)
        self.usual = np.array([cases[-1][1] for cases in by_token.values()], F)
        self.others = ByContext(
            (context, (place, bias))
            for place, cases in enumerate(by_token.values())
            for context, bias in cases[:-1]
        )


def _add(scores: Floats, row: Row) -> None:
    table = derived(row.settings, _Table)
    biases = table.usual.copy()
    for place, bias in table.others.due(row.history):
        biases[place] = bias
    places = np.flatnonzero(biases != 0)
    columns, biases = row.columns(table.tokens[places]), biases[places]
    change(scores, columns, scores[columns] + biases)
    scores[columns[biases == -np.inf]] = -HUGE


RULE = ScoreRule(
    fields=(
        Field("logit_bias", Mapping[int, float] | None, None, optional(_check)),
        Field("sequence_bias", Sequence[tuple[Sequence[int], float]], (), _check_sequences),
    ),
    in_use=lambda settings: {"logit_bias": settings.logit_bias, "sequence_bias": settings.sequence_bias},
    apply=_add,
)
