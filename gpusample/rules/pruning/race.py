"""Finds the few tokens that can win a draw.

The largest z + noise is the shortest wait, -ln(1 - u) / exp(z). A token's first 32 bits bound its u.
"""

import math
from typing import Any

import numpy as np

from .. import draw, noise
from ..draw import OUT_OF_REACH, Lot
from ..exact import F, Floats
from ..survivors import Survivors
from . import high_words
from .candidates import Scan

_ROUNDING = 1.001  # far more than float32 can be off in a wait
_WORDS = 2.0**32
_MANY_TOKENS = 256
_MANY_LOTS = 8  # from here on, small lots are cheaper drawn together and whole


def _unbeaten(waits: Floats, words: Any, weights: Floats) -> Any:
    """Where a token's least wait is no longer than the leader's greatest. `waits` are times 2^32."""
    leader = waits.argmin()
    u = (int(words[leader]) + 1) / _WORDS
    longest = -math.log1p(-u) * _WORDS / float(weights[leader]) if u < 1 else math.inf
    return (waits <= longest * _ROUNDING).nonzero()[0]


def _may_win(words: Any, weights: Floats) -> Any:
    """The places of those that may. The largest weight is 1, and a weight of 0 waits for ever."""
    places = None
    if len(words) > _MANY_TOKENS:  # u is below -ln(1 - u), and spares the logarithm
        waits = words.astype(F)
        waits += F(2.0**-33)  # no u is less, and 0 / 0 has no order
        waits /= weights
        places = _unbeaten(waits, words, weights)
        words, weights = words[places], weights[places]
    able = _unbeaten((2.0**-33 - np.log1p(words / -_WORDS) * _WORDS) / weights, words, weights)
    return able if places is None else places[able]


def contenders(lot: Lot) -> Lot:
    """A lot with the same winner, and nearly always no other token."""
    if len(lot.tokens) == 1:
        return lot
    words = high_words.of_tokens(lot.tokens, (lot.seed, lot.position, lot.stream))
    able = _may_win(words, np.exp(lot.z - lot.z.max()))
    return lot._replace(tokens=lot.tokens[able], z=lot.z[able])


def winners(lots: list[Lot]) -> list[int]:
    least = _MANY_TOKENS if len(lots) >= _MANY_LOTS else 0
    return draw.winners([contenders(lot) if len(lot.tokens) > least else lot for lot in lots])


def unfiltered(scan: Scan) -> Survivors | None:
    """For a row with no filter: those that may win, and the best, from which z is measured."""
    if not scan.can_weigh:
        return None
    row, size = scan.row, len(scan.scores)
    near = scan.reach(scan.floor_at(-float(OUT_OF_REACH)))
    if np.count_nonzero(near) <= max(size // 16, _MANY_TOKENS):
        return scan.filtered(scan.ranked(near.nonzero()[0]))
    words = high_words.of_span(row.vocab_start, size, (row.seed, row.position, noise.Stream.DRAW))
    columns = np.union1d(_may_win(words, scan.weights()), scan.best_column)
    return scan.filtered(scan.ranked(columns[near[columns]]))
