"""How a rule that changes scores is declared, and the helpers that such rules share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from .exact import HUGE, Floats, saturate
from .fields import Field, Operand
from .row import Row

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class ScoreRule:
    fields: tuple[Field, ...]
    in_use: Callable[[Any], Mapping[str, Any]]  # for each field that switches it on, whether it does
    apply: Callable[[Floats, Row], None]  # changes the scores in place
    operands: Mapping[str, Operand] = field(default_factory=dict)


def change(scores: Floats, where: Any, changed: Floats) -> None:
    """Infinite scores skip all arithmetic, and finite ones stay finite."""
    before = scores[where]
    scores[where] = np.where(np.abs(before) < HUGE, saturate(changed), before)


def match_lengths(history: Any, longest: int) -> Any:
    """For each place in the history, how many tokens before it equal those at the history's end."""
    lengths = np.zeros(len(history), np.int32)
    places = np.flatnonzero(history[:-1] == history[-1:]) + 1
    for length in range(1, min(longest, len(history)) + 1):
        places = places[places >= length]
        places = places[history[places - length] == history[-length]]
        if not len(places):
            break
        lengths[places] = length
    return lengths


class ByContext(Generic[_Item]):
    """Items that are each due after certain tokens. Finding those that are does not look at the others."""

    def __init__(self, items: Iterable[tuple[tuple[int, ...], _Item]]) -> None:
        self._after: dict[tuple[int, ...], list[_Item]] = {}
        for context, item in items:
            self._after.setdefault(context, []).append(item)
        self._lengths = sorted(set(map(len, self._after)))

    def due(self, history: Any) -> list[_Item]:
        """Those with the shortest contexts first. No context may be empty."""
        end = tuple(history[-self._lengths[-1] :].tolist()) if self._lengths else ()
        fitting = (end[-length:] for length in self._lengths if length <= len(end))
        return [item for context in fitting for item in self._after.get(context, ())]
