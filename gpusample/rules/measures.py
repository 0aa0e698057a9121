"""The tokens that a draw could have given: their mask words, and their entropy."""

from typing import Any

import numpy as np

from . import exact
from .exact import HUGE, F, Floats, saturate
from .survivors import Survivors


def drawable(survivors: Survivors) -> Any:
    """Their columns, in rank order. Beside an infinite score, no finite one can be drawn."""
    return survivors.columns[survivors.scores == HUGE] if survivors.scores[0] == HUGE else survivors.columns


def mask_words(columns: Any, words: int) -> Any:
    allowed = np.zeros(32 * words, bool)
    allowed[columns] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def entropy(survivors: Survivors) -> Floats:
    if survivors.forced:
        return F(0)
    return saturate(np.maximum(exact.log(survivors.total) + survivors.mean_depth, F(0)))
