"""A row's stages as the words that templates/lib/queries/steps runs: a function's number and its request."""

from functools import lru_cache

from ..rules.filters import FILTERS, min_p, temperature, top_k, top_p, xtc
from ..rules.recipe import Recipe
from ..rules.stages import FIRST, Ask, Stage, Step

FUNCTION_BITS = 0xFF
ENDS_STAGE = 1 << 24
DRAWS = 1 << 25

_NAMES = (step.function for each in FILTERS.values() for stage in each.stages for step in stage.steps)
FUNCTIONS = {name: number for number, name in enumerate(dict.fromkeys(filter(None, _NAMES)), 1)}

# Nearly every request's stages fit this order, for which the bounded kernel has code without a loop.
USUAL_ORDER = (temperature.FIXED, top_k.STAGE, top_p.STAGE, min_p.STAGE, xtc.STAGE, temperature.FIXED, FIRST)


def _words(steps: list[Step]) -> list[int]:
    words = [FUNCTIONS.get(step.function, 0) | int(step.asks) for step in steps]
    words[-1] |= ENDS_STAGE
    return words


# Every record has these ahead of its own steps, for a row whose best token prepare could not know.
FINDING_THE_BEST = _words([Step(asks=Ask.ENDS), Step("keep_measured")])
(FINAL_TOTAL,) = _words([Step(asks=Ask.MASS)])
MOST_STEPS = sum(max(len(stage.steps) for stage in each.stages) for each in FILTERS.values()) + 2


def step_words(recipe: Recipe) -> tuple[int, ...]:
    return _step_words(recipe.stages, min(recipe.operands["min_keep"], 2))


def usual_stages(recipe: Recipe) -> int:
    """A bit for each place in USUAL_ORDER that the stages take; 0 if they do not fit."""
    return 0 if recipe.operands["min_keep"] > 1 else _usual_places(recipe.stages)


@lru_cache(maxsize=256)
def _step_words(stages: tuple[Stage, ...], min_keep: int) -> tuple[int, ...]:
    return *(word for stage in stages for word in _words(stage.steps_for(min_keep))), FINAL_TOTAL, DRAWS


@lru_cache(maxsize=256)
def _usual_places(stages: tuple[Stage, ...]) -> int:
    left, bits = list(stages), 0
    for place, stage in enumerate(USUAL_ORDER):
        if left[:1] == [stage]:
            del left[0]
            bits |= 1 << place
    return 0 if left else bits
