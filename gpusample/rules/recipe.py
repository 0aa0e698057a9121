"""What some settings come to: the rules in use, the stages in order, and their operands."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

from .declared import OPERANDS
from .filters import FILTERS, temperature
from .score_rule import ScoreRule
from .scoring import SCORE_RULES
from .settings import Settings, derived, stage_order
from .stages import FIRST, Filter, Stage

_NEUTRAL = Settings()
# A score rule that is not in use has operands of 0, and so an empty window.
_IDLE_OPERANDS = {name: operand.compute(_NEUTRAL) for name, operand in OPERANDS.items()} | {
    name: 0 for rule in SCORE_RULES for name in rule.operands
}


@dataclass(eq=False)
class Recipe:
    score_rules: tuple[ScoreRule, ...]
    scoring: frozenset[str]  # the fields that switch those rules on
    stages: tuple[Stage, ...]  # those that can change anything
    operands: dict[str, Any]
    filters: tuple[Stage, ...]  # the stages that look at the tokens
    first_count: (
        int  # the most tokens that the first filter keeps, ties aside, if it is one that counts; else 0
    )


def _until_first(stages: list[Stage]) -> list[Stage]:
    """Where only the first in rank stays, a stage matters only if it, or a later one, can drop the best."""
    if FIRST not in stages:
        return stages
    stages = stages[: stages.index(FIRST)]
    while stages and not stages[-1].may_drop_best:
        stages.pop()
    return [*stages, FIRST]


def _derive(settings: Settings) -> Recipe:
    operands = _IDLE_OPERANDS | {"min_keep": OPERANDS["min_keep"].compute(settings)}
    chosen, rules = [], []
    scoring: list[str] = []
    used: list[Filter | ScoreRule] = []
    for each in map(FILTERS.__getitem__, stage_order(settings)):
        if stage := each.choose(settings):
            chosen.append(stage)
            used.append(each)
    for rule in SCORE_RULES:
        switches = rule.in_use(settings)
        if any(switches.values()):
            rules.append(rule)
            scoring += compress(switches, switches.values())
    for declared in (*used, *rules):
        for name, operand in declared.operands.items():
            operands[name] = operand.compute(settings)
    stages = tuple(_until_first(chosen))
    filters = tuple([stage for stage in stages if stage is not temperature.FIXED])
    first_count = int(filters[0].at_most(operands)) if filters and filters[0].at_most else 0
    return Recipe(tuple(rules), frozenset(scoring), stages, operands, filters, first_count)


def recipe_of(settings: Settings) -> Recipe:
    return derived(settings, _derive)
