"""Adds a bias to the listed tokens. -inf is a ban."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...inputs import values
from ..exact import HUGE, F, Floats
from ..fields import Field, finite, optional
from ..row import Row
from ..score_rule import ScoreRule, change


def _check(name: str, value: object) -> values.LogitBias | None:
    if not isinstance(value, Mapping):
        raise values.refusal(name, "a mapping from token id to bias", value)
    values.check_length(name, value, "biases")
    biases = {values.token_id(name, token): values.bias(name, bias) for token, bias in value.items()}
    return values.LogitBias(biases) if biases else None


def biases_of(settings: Any) -> dict[int, Any]:
    """Those that change a score, as float32."""
    given = (settings.logit_bias or {}).items()
    rounded = ((token, F(bias) if bias == -np.inf else finite(bias)) for token, bias in given)
    return {token: bias for token, bias in rounded if bias}


def _add(scores: Floats, row: Row) -> None:
    by_token = biases_of(row.settings)
    columns, biases = row.columns(list(by_token)), np.array(list(by_token.values()), F)
    change(scores, columns, scores[columns] + biases)
    scores[columns[biases == -np.inf]] = -HUGE


RULE = ScoreRule(
    fields=(Field("logit_bias", Mapping[int, float] | None, None, optional(_check)),),
    in_use=lambda settings: {"logit_bias": settings.logit_bias},
    apply=_add,
)
