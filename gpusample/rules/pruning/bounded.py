"""Rows whose first filter keeps nothing below a bound: top-k, top-H, min-p and greedy ones."""

import numpy as np

from ..exact import SMALLEST_FLOAT
from ..stages import FIRST
from ..survivors import Survivors
from .candidates import Scan

_LEAST_CHUNKS, _CHUNKS_PER_TOKEN = 1024, 4


def _floor_for(scan: Scan, count: int) -> float:
    """A score that `count` tokens reach: the best of as many chunks do."""
    if count == 1:
        return float(scan.best)
    scores, chunks = scan.scores, max(_LEAST_CHUNKS, _CHUNKS_PER_TOKEN * count)
    if len(scores) >= 2 * chunks:
        scores = scores[: len(scores) // chunks * chunks].reshape(-1, chunks).max(axis=0)
    return float(np.partition(scores, -count)[-count]) if count < len(scores) else -np.inf


def by_count(scan: Scan) -> Survivors:
    if scan.recipe.filters[0] is FIRST and abs(scan.best) >= SMALLEST_FLOAT:
        return scan.filtered(Survivors(np.array([scan.best_column]), np.array([scan.best])), done=FIRST)
    return scan.filtered(scan.ranked_from(_floor_for(scan, scan.recipe.first_count)))


def by_min_p(scan: Scan) -> Survivors | None:
    if not scan.can_weigh:
        return None
    floor = min(scan.floor_at(float(scan.row["log_min_p"])), _floor_for(scan, int(scan.row["min_keep"])))
    return scan.filtered(scan.ranked_from(floor))
