"""Finds the few tokens that can win a draw, from bounds on their noise."""

import numpy as np

from .. import draw, noise
from ..draw import Lot
from ..exact import F

_LEADERS, _FEW = 64, 2048
_ROUNDING = F(0.01)  # far more than float32 can be off in a value


def contenders(lot: Lot) -> Lot:
    """A lot with the same winner. Noise is at most -ln(u), so few tokens can pass the best of the leaders."""
    if len(lot.tokens) <= _FEW or np.ptp(lot.tokens) > 8 * len(lot.tokens):
        return lot
    key = lot.seed, lot.position, lot.stream
    bar = (lot.z[:_LEADERS] + noise.gumbel(noise.noise_bits(lot.tokens[:_LEADERS], *key))).max()
    able = noise.high_words(lot.tokens, *key).astype(F) * F(2.0**-32) <= np.exp(lot.z - (bar - _ROUNDING))
    return lot._replace(tokens=lot.tokens[able], z=lot.z[able])


def winners(lots: list[Lot]) -> list[int]:
    return draw.winners([contenders(lot) for lot in lots])
