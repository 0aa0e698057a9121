"""Rows whose first filter is top-p. Only the likely tokens are sorted, and the rest weighed roughly."""

import math
from dataclasses import replace

import numpy as np

from ..exact import MASS_BITS, Floats
from ..filters import top_p
from ..survivors import Survivors, count_to_reach
from .candidates import Scan

TAIL_ERROR = 5e-6  # twice what NumPy's exponential and ours differ by, wherever a mass is above 0
_FEW = 512


def _least_weight(weights: Floats, share: float) -> float:
    """The tokens that weigh less than this have less than `share` of the total between them."""
    spare, least = share * float(weights.sum()), 0.0
    while True:
        # Each token that is left may take an equal part of what those dropped have not used.
        least = max(least, spare / len(weights))
        heavy = weights.compress(weights >= least)
        if not _FEW < len(heavy) < 0.8 * len(weights):
            return least
        spare -= float(weights.sum()) - float(heavy.sum())
        weights = heavy


def survivors(scan: Scan) -> Survivors | None:
    if not scan.can_weigh:
        return None
    weights, share = scan.weights(), int(scan.row["top_p"])
    least = _least_weight(weights, 0.95 * (1 - share * 2.0**-32))
    candidates = scan.ranked_from(scan.floor_at(math.log(least)))
    masses = replace(candidates, scale=scan.scale).masses

    weights[candidates.columns] = 0
    tail = float(weights.sum(dtype=np.float64)) * 2.0**MASS_BITS
    doubt = tail * TAIL_ERROR + len(weights) - len(candidates)  # each exact mass is rounded, too
    fewest, most = (
        max(count_to_reach(np.append(masses, int(rest)), share), scan.row["min_keep"])
        for rest in (max(tail - doubt, 0), tail + doubt)
    )
    return (
        scan.filtered(candidates.keep(most), done=top_p.STAGE) if fewest == most <= len(candidates) else None
    )
