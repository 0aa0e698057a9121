"""A row's stages as the words that templates/lib/queries/steps runs: a function's number and its request."""

from functools import lru_cache
from operator import attrgetter

from ..limits import MAX_OWN_STAGES
from ..rules.filters import FILTERS, min_p, temperature, top_k, top_p, xtc
from ..rules.own_stages import evaluation as own_stages
from ..rules.recipe import Recipe
from ..rules.running import RUNNING_RULES
from ..rules.stages import FIRST, Ask, Step, steps_for

FUNCTION_BITS = 0xFF
ENDS_STAGE = 1 << 24
DRAWS = 1 << 25

_STAGES = (
    *(stage for each in FILTERS.values() for stage in each.stages),
    own_stages.WITH_SPREAD,
    *(rule.stage for rule in RUNNING_RULES),
)
_NAMES = (step.function for stage in _STAGES for step in stage.steps)
FUNCTIONS = {name: number for number, name in enumerate(dict.fromkeys(filter(None, _NAMES)), 1)}
RARE_FUNCTIONS = set(FUNCTIONS) - {
    step.function for stage in _STAGES if not stage.rare for step in stage.steps
}

# Nearly every request's stages fit this order, for which the bounded kernel has code without a loop.
USUAL_ORDER = (
    *(
        temperature.FIXED,
        top_k.STAGE,
        top_p.STAGE,
        min_p.STAGE,
        xtc.STAGE,
        xtc.SPARING,
        temperature.FIXED,
        FIRST,
    ),
    *(own_stages.PLAIN, *(rule.stage for rule in RUNNING_RULES)),
)
_STEPS_OF = attrgetter("steps")  # each user's stage is another object, with one of two kinds of steps


def _words(steps: list[Step]) -> list[int]:
    words = [FUNCTIONS.get(step.function, 0) | int(step.asks) for step in steps]
    words[-1] |= ENDS_STAGE
    return words


# Every record has these ahead of its own steps, for a row whose best token prepare could not know.
FINDING_THE_BEST = _words([Step(asks=Ask.ENDS), Step("keep_measured")])
(FINAL_TOTAL,) = _words([Step(asks=Ask.MASS)])
MOST_STEPS = (
    sum(max(len(stage.steps) for stage in each.stages) for each in FILTERS.values())
    + MAX_OWN_STAGES * len(own_stages.WITH_SPREAD.steps)
    + max(len(rule.stage.steps) for rule in RUNNING_RULES)
    + 2
)


def step_words(recipe: Recipe) -> tuple[int, ...]:
    return _step_words(tuple(map(_STEPS_OF, recipe.stages)), min(recipe.operands["min_keep"], 2))


def usual_stages(recipe: Recipe) -> int:
    """A bit for each place in USUAL_ORDER that the stages take; 0 if they do not fit."""
    return 0 if recipe.operands["min_keep"] > 1 else _usual_places(tuple(map(_STEPS_OF, recipe.stages)))


@lru_cache(maxsize=256)
def _step_words(stages: tuple[tuple[Step, ...], ...], min_keep: int) -> tuple[int, ...]:
    return *(word for steps in stages for word in _words(steps_for(steps, min_keep))), FINAL_TOTAL, DRAWS


@lru_cache(maxsize=256)
def _usual_places(stages: tuple[tuple[Step, ...], ...]) -> int:
    left, bits = list(stages), 0
    for place, stage in enumerate(USUAL_ORDER):
        if left[:1] == [stage.steps]:
            del left[0]
            bits |= 1 << place
    return 0 if left else bits
