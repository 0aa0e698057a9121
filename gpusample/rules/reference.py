"""From a row's logits to the tokens that it draws from, in NumPy. The kernels must match it bit for bit."""

import numpy as np

from . import exact
from .amendments import forced_token
from .exact import HUGE, Floats
from .recipe import recipe_of
from .row import Row
from .survivors import Survivors


def scores_of(row: Row) -> Floats:
    scores = exact.sanitize(row.logits)
    if row.mask is not None:
        scores[~row.mask] = -HUGE
    for rule in recipe_of(row.settings).score_rules:
        rule.apply(scores, row)
    return scores


def survivors_of(row: Row) -> Survivors:
    """There may be none."""
    recipe = recipe_of(row.settings)
    if forced := forced_token(row):
        survivors = Survivors(np.array([forced[1] - row.vocab_start]), np.zeros(1, exact.F), forced=True)
        return recipe.running.stage.reference(survivors, row) if recipe.running else survivors
    scores = scores_of(row)
    columns = exact.rank_order(scores, recipe.first_count or None)
    survivors = Survivors(columns, scores[columns])
    for stage in recipe.stages if survivors else ():
        survivors = stage.reference(survivors, row)
    return survivors
