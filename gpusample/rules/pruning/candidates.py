"""A row's scores and the best of them, and the way from a few candidates to the survivors."""

from typing import Any, NamedTuple

import numpy as np

from .. import exact
from ..exact import HUGE, LARGEST_SCORE, SMALLEST_FLOAT, F, Floats
from ..filters import temperature
from ..recipe import Recipe
from ..row import Row
from ..stages import Stage
from ..survivors import Survivors

_ONE = F(1)
_FEW = 256  # beyond it, a stable sort is the slower one
# Within this factor of 1, a scale neither brings out a subnormal gap nor lifts a banned token.
_MILD_SCALE = 1e6


class Scan(NamedTuple):
    row: Row
    recipe: Recipe
    scores: Floats  # never written to. None is NaN, but some may be infinite or subnormal.
    best_column: int
    best: Floats

    @property
    def scale(self) -> Floats:
        """As the first filter sees it, or the draw if there is none."""
        return self.row["scale"] if self.recipe.stages[:1] == (temperature.FIXED,) else _ONE

    @property
    def can_weigh(self) -> bool:
        return bool(1 / _MILD_SCALE < self.scale < _MILD_SCALE)

    def weights(self) -> Floats:
        """Every token's, from NumPy's own exponential."""
        z = self.scores - self.best
        z *= self.scale
        return np.exp(z, out=z)

    def floor_at(self, z: float) -> float:
        """A score that every token with at least this z reaches, however that was rounded."""
        best, gap = float(self.best), z / float(self.scale)
        return best + gap - 1e-6 * (abs(best) - gap) - 4 * float(SMALLEST_FLOAT)

    def reach(self, floor: float) -> Any:
        """Whether each token is allowed and scores at least this much, where a subnormal counts as 0."""
        least = -SMALLEST_FLOAT if abs(floor) < SMALLEST_FLOAT else F(max(floor, -float(LARGEST_SCORE)))
        return self.scores >= least

    def ranked_from(self, floor: float) -> Survivors:
        return self.ranked(self.reach(floor).nonzero()[0])

    def ranked(self, columns: Any) -> Survivors:
        """For ascending columns, none of them banned."""
        scores = self.scores[columns]
        scores[np.abs(scores) < SMALLEST_FLOAT] = 0
        order = (-scores).argsort(kind="stable") if len(scores) <= _FEW else exact.rank_order(scores)
        return Survivors(columns[order], scores[order])

    def filtered(self, survivors: Survivors, done: Stage | None = None) -> Survivors:
        for stage in self.recipe.stages:
            if stage is not done:
                survivors = stage.reference(survivors, self.row)
        return survivors


def _masked(scores: Floats, mask: Any) -> Floats:
    """By arithmetic, since selecting by a mask takes a branch for each token."""
    limits = mask.astype(F)
    limits -= F(0.5)
    limits *= 2 * HUGE
    return np.minimum(scores, limits, out=limits)


def scan_of(row: Row, recipe: Recipe) -> Scan:
    """Logits that nothing changes serve as they are."""
    scores = row.logits
    if recipe.score_rules or np.isnan(scores[column := scores.argmax()]):
        scores, column = exact.sanitize(scores), None
    if row.mask is not None:
        scores, column = _masked(scores, row.mask), None
    for rule in recipe.score_rules:
        rule.apply(scores, row)
    column = scores.argmax() if column is None else column
    return Scan(row, recipe, scores, column, scores[column])
