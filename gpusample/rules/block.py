"""Block verification (Sun et al. 2024). It keeps more drafts than testing each alone, for the same output."""

import numpy as np

from . import draw, exact, noise
from .exact import F, Floats, saturate
from .row import Row
from .survivors import Survivors

LEAST_Q = F(1e-30)
_ZERO, _ONE = F(0), F(1)


def _target(survivors: Survivors) -> Floats:
    return np.ones(1, F) if survivors.forced else survivors.probabilities


def weight_after(weight: Floats, survivors: Survivors, draft: int, draft_probs: Floats) -> Floats:
    """min(1, weight * p / q), for the draft's column."""
    share = saturate(weight * _target(survivors)[survivors.columns == draft].sum())
    q = max(draw.drafted_probabilities(draft_probs, [draft])[0], LEAST_Q)
    return _ONE if share >= q else np.minimum(saturate(share * exact.reciprocal(q)), _ONE)


def chance(row: Row, drafts_before: int) -> Floats:
    """Keyed by the block's start. Coins past the row's end were seen, so no later block may meet them."""
    bits = noise.noise_bits([drafts_before], row.seed, row.position - drafts_before, noise.Stream.BLOCK)
    return noise.uniform(bits)[0]


def ending(
    row: Row, survivors: Survivors, weight: Floats, draft_probs: Floats, coin: Floats
) -> draw.Lot | None:
    """What to draw in the draft's place, if the row may end here."""
    excess = saturate(
        saturate(weight * _target(survivors)) - draw.drafted_probabilities(draft_probs, survivors.columns)
    )
    mass = exact.from_fixed(exact.fixed(np.maximum(excess, _ZERO)).sum())
    if saturate(coin * (mass + (_ONE - weight))) > mass:
        return None
    return draw.excess_lot(row, survivors, excess) if excess.max() > 0 else draw.plain_lot(row, survivors)
