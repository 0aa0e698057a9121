"""The repetition, frequency and presence penalties, on the tokens in a window of the history."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from ...inputs import values
from .. import exact
from ..exact import LARGEST_FLOAT, F, Floats, saturate
from ..fields import Field, as_count, as_float, as_positive_float, count, optional
from ..row import Row
from ..score_rule import ScoreRule, change


def _in_use(settings: Any) -> dict[str, Any]:
    counts = settings.penalty_window != 0
    return {
        "repetition_penalty": counts and settings.repetition_penalty != 1,
        "frequency_penalty": counts and settings.frequency_penalty,
        "presence_penalty": counts and settings.presence_penalty,
    }


def _counted(tokens: Any, row: Row) -> tuple[Any, Any]:
    """The columns of these tokens, and how often each occurs."""
    columns = np.sort(tokens) - np.int32(row.vocab_start)
    columns = columns[slice(*columns.searchsorted(np.array([0, len(row.logits)], np.int32)))]
    edges = np.flatnonzero(np.diff(columns, prepend=np.int32(-1), append=np.int32(-1)) != 0)
    return columns[edges[:-1]].astype(np.intp), edges[1:] - edges[:-1]


def _penalise(scores: Floats, row: Row) -> None:
    start = max(0, len(row.history) - row["penalty_window"])
    everything, generated = row.history[start:], row.history[max(start, row.prompt_length) :]
    rule = row.settings.penalize_prompt

    columns, counts = _counted(generated if rule == "none" else everything, row)
    negative = scores[columns] < 0
    if row.settings.repetition_compounds:
        power = counts.astype(F) * row["log2_repetition"]
        factor = exact.exp2(np.where(negative, power, -power))
    else:
        factor = np.where(negative, row["repetition"], row["inverse_repetition"])
    change(scores, columns, scores[columns] * factor)

    if rule == "repetition":
        columns, counts = _counted(generated, row)
    penalty = saturate(row["frequency"] * counts.astype(F), LARGEST_FLOAT) + row["presence"]
    change(scores, columns, scores[columns] - saturate(penalty, LARGEST_FLOAT))


RULE = ScoreRule(
    fields=(
        Field("repetition_penalty", float, 1.0, values.positive),
        Field("repetition_compounds", bool, False, values.flag),
        Field("frequency_penalty", float, 0.0, values.real),
        Field("presence_penalty", float, 0.0, values.real),
        Field("penalty_window", int | None, None, optional(count)),
        Field(
            "penalize_prompt",
            Literal["repetition", "all", "none"],
            "repetition",
            partial(values.choice, options=("repetition", "all", "none")),
        ),
    ),
    in_use=_in_use,
    apply=_penalise,
    operands={
        "repetition": as_positive_float(lambda settings: settings.repetition_penalty),
        "inverse_repetition": as_positive_float(lambda settings: 1 / settings.repetition_penalty),
        "log2_repetition": as_float(lambda settings: math.log2(settings.repetition_penalty)),
        "frequency": as_float(lambda settings: settings.frequency_penalty),
        "presence": as_float(lambda settings: settings.presence_penalty),
        "penalty_window": as_count(lambda settings: settings.penalty_window),
    },
)
