"""The Gumbel draw, and the test of a drafted token."""

from typing import Any, NamedTuple

import numpy as np

from . import exact, noise
from .exact import F, Floats, saturate
from .row import Row
from .survivors import Survivors

# Noise lies between -3.9 and 45.1, so a token this far behind another cannot win.
OUT_OF_REACH = F(50)
_NO_GAP = np.zeros(1, F)


class Lot(NamedTuple):
    """Tokens in rank order, of which the one with the largest z + noise wins."""

    tokens: Any
    z: Floats
    seed: int
    position: int
    stream: noise.Stream


def _lot(row: Row, columns: Any, z: Floats, stream: noise.Stream) -> Lot:
    near = z >= z.max() - OUT_OF_REACH
    return Lot(columns[near] + row.vocab_start, z[near], row.seed, row.position, stream)


def plain_lot(row: Row, survivors: Survivors) -> Lot:
    if len(survivors) == 1:
        return certain_lot(row, int(survivors.columns[0]) + row.vocab_start)
    return _lot(row, survivors.columns, survivors.z, noise.Stream.DRAW)


def certain_lot(row: Row, token: int) -> Lot:
    return Lot(np.array([token]), _NO_GAP, row.seed, row.position, noise.Stream.DRAW)


def excess_lot(row: Row, survivors: Survivors, excess: Floats) -> Lot:
    """Each survivor's chance is in proportion to its excess, of which some must be above 0."""
    return _lot(row, survivors.columns, exact.log(excess), noise.Stream.RESIDUAL)


def drafted_probabilities(draft_probs: Floats, columns: Any) -> Floats:
    """A NaN or a negative one counts as 0."""
    return np.maximum(exact.sanitize(draft_probs[columns]), F(0))


def draft_lot(row: Row, survivors: Survivors, draft: int, draft_probs: Floats) -> tuple[Lot, bool]:
    """What to draw from after testing a draft that came from `draft_probs`, and whether it passed."""
    p = survivors.probabilities
    q = drafted_probabilities(draft_probs, survivors.columns)
    drafted = survivors.columns == draft - row.vocab_start
    if np.any(saturate(noise.coin(row.seed, row.position, noise.Stream.ACCEPT) * q[drafted]) < p[drafted]):
        return certain_lot(row, draft), True
    excess = saturate(p - q)
    if excess.max() > 0:
        return excess_lot(row, survivors, excess), False
    return _lot(row, survivors.columns, survivors.z, noise.Stream.RESIDUAL), False


def winners(lots: list[Lot]) -> list[int]:
    """Each lot's token. The noise of all is made at once, since small arrays cost NumPy the most."""
    sizes = [len(lot.tokens) for lot in lots]
    if sum(sizes) == len(lots):
        return [int(lot.tokens[0]) for lot in lots]
    keys = np.array([(lot.seed, lot.position, lot.stream) for lot in lots], np.uint64).T
    seeds, positions, streams = keys if len(lots) == 1 else np.repeat(keys, sizes, axis=1)
    tokens = np.concatenate([lot.tokens for lot in lots])
    values = np.concatenate([lot.z for lot in lots])
    values += noise.gumbel(noise.noise_bits(tokens, seeds, positions, streams))
    shares = np.split(values, np.cumsum(sizes[:-1], dtype=np.int64))
    return [int(lot.tokens[share.argmax()]) for lot, share in zip(lots, shares, strict=True)]
