"""The CPU backend's shortcuts. They look closely at few tokens, and give the reference's bits.

A shortcut returns a row's survivors, or None where its bounds leave them open.
"""

from collections.abc import Callable

from .. import reference
from ..amendments import forced_token
from ..filters import min_p, top_p
from ..recipe import Recipe, recipe_of
from ..row import Row
from ..survivors import Survivors
from . import bounded, nucleus, race
from .candidates import Scan, scan_of
from .race import winners

__all__ = ["survivors_of", "winners"]

# Beyond it, infinite and banned logits would not be far enough from the best to pass for scores.
_LARGEST_BEST = 1e20


def _shortcut_for(recipe: Recipe, token_only: bool) -> Callable[[Scan], Survivors | None] | None:
    if not recipe.filters:
        return race.unfiltered if token_only else None
    if recipe.first_count:
        return bounded.by_count
    return {min_p.STAGE: bounded.by_min_p, top_p.STAGE: nucleus.survivors}.get(recipe.filters[0])


def survivors_of(row: Row, token_only: bool = False) -> Survivors:
    """The reference's. With `token_only`, some that cannot win the plain draw may be missing."""
    recipe = recipe_of(row.settings)
    if (shortcut := _shortcut_for(recipe, token_only)) and not forced_token(row):
        scan = scan_of(row, recipe)
        if abs(scan.best) < _LARGEST_BEST and (survivors := shortcut(scan)):
            return survivors
    return reference.survivors_of(row)
