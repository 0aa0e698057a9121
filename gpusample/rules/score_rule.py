"""How a rule that changes scores is declared, and the helpers that such rules share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .exact import HUGE, Floats, saturate
from .fields import Field, Operand
from .row import Row


@dataclass(frozen=True, eq=False)
class ScoreRule:
    fields: tuple[Field, ...]
    in_use: Callable[[Any], Mapping[str, Any]]  # for each field that switches it on, whether it does
    apply: Callable[[Floats, Row], None]  # changes the scores in place
    operands: Mapping[str, Operand] = field(default_factory=dict)


def change(scores: Floats, where: Any, changed: Floats) -> None:
    """Infinite scores skip all arithmetic, and finite ones stay finite."""
    scores[where] = np.where(np.abs(scores[where]) < HUGE, saturate(changed), scores[where])


def match_lengths(history: Any, longest: int) -> Any:
    """For each place in the history, how many tokens before it equal those at the history's end."""
    lengths = np.zeros(len(history), np.int32)
    places = np.arange(len(history))
    for length in range(1, min(longest, len(history)) + 1):
        places = places[places >= length]
        places = places[history[places - length] == history[-length]]
        if not len(places):
            break
        lengths[places] = length
    return lengths
