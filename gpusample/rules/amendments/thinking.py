"""A thinking budget: once it is spent, the closing tokens are forced."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_MATCH
from ..fields import Field, as_count, count, optional
from ..row import Row
from ..rule import Rule

_marker = partial(values.ordered_ids, most=MAX_MATCH)


def closing_of(settings: Any) -> tuple[int, ...]:
    closing: tuple[int, ...] = settings.thinking_closing_ids or settings.thinking_end_ids
    return closing


def _last_place(history: Any, marker: Sequence[int]) -> int:
    """Where the marker last begins, or -1."""
    places = np.flatnonzero(np.asarray(history)[: max(len(history) - len(marker) + 1, 0)] == marker[0])
    for offset, token in enumerate(marker):
        places = places[np.asarray(history)[places + offset] == token]
    return int(places[-1]) if len(places) else -1


def _check(settings: Any) -> None:
    start, end, closing = (
        settings.thinking_start_ids,
        settings.thinking_end_ids,
        settings.thinking_closing_ids,
    )
    if closing is not None and not (end and closing[-len(end) :] == end):
        raise ParameterError("thinking_closing_ids", "thinking_closing_ids must end with thinking_end_ids")
    if settings.thinking_budget is not None and not (start and end):
        name = "thinking_end_ids" if start else "thinking_start_ids"
        raise ParameterError(name, f"thinking_budget needs {name}, the tokens that mark the model's thinking")
    name, forced = "thinking_end_ids" if closing is None else "thinking_closing_ids", closing_of(settings)
    if start and _last_place(start + forced, start) > 0:
        raise ParameterError(
            name, f"{name} would complete thinking_start_ids again, and never end the thinking"
        )
    if end and _last_place(forced[:-1], end) >= 0:
        raise ParameterError(
            name, f"{name} holds thinking_end_ids ahead of its end, which would cut it short"
        )


def due(row: Row) -> int | None:
    settings = row.settings
    if (
        settings.thinking_budget is None
        or (start := _last_place(row.history, settings.thinking_start_ids)) < 0
    ):
        return None
    thought, closing = row.history[start + len(settings.thinking_start_ids) :], closing_of(settings)
    if len(thought) < settings.thinking_budget or _last_place(thought, settings.thinking_end_ids) >= 0:
        return None
    end = tuple(thought[-len(closing) :].tolist())
    return closing[
        max(begun for begun in range(len(closing)) if not begun or end[-begun:] == closing[:begun])
    ]


RULE = Rule(
    fields=(
        Field("thinking_budget", int | None, None, optional(count)),
        Field("thinking_start_ids", Sequence[int], (), _marker),
        Field("thinking_end_ids", Sequence[int], (), _marker),
        Field("thinking_closing_ids", Sequence[int] | None, None, optional(_marker)),
    ),
    in_use=lambda settings: settings.thinking_budget is not None,
    operands={"thinking_budget": as_count(lambda settings: settings.thinking_budget)},
    check=_check,
)
