"""What some settings come to: the rules in use, the stages in order, and their operands."""

from dataclasses import dataclass
from typing import Any

from .declared import OPERANDS
from .filters import FILTERS, temperature
from .score_rule import ScoreRule
from .scoring import SCORE_RULES
from .settings import Settings, derived, stage_order
from .stages import FIRST, Stage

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

    @property
    def filters(self) -> tuple[Stage, ...]:
        """The stages that look at the tokens."""
        return tuple(stage for stage in self.stages if stage is not temperature.FIXED)

    @property
    def first_count(self) -> int:
        """The most tokens that the first filter keeps, ties aside, if it is one that counts; else 0."""
        first = next(iter(self.filters), None)
        return int(first.at_most(self.operands)) if first and first.at_most else 0


def _until_first(stages: list[Stage]) -> list[Stage]:
    """Where only the first in rank stays, a stage matters only if it, or a later one, can drop the best."""
    if FIRST not in stages:
        return stages
    stages = stages[: stages.index(FIRST)]
    while stages and not stages[-1].may_drop_best:
        stages.pop()
    return [*stages, FIRST]


def _derive(settings: Settings) -> Recipe:
    chosen = {
        FILTERS[name]: stage for name in stage_order(settings) if (stage := FILTERS[name].choose(settings))
    }
    switches = {rule: [name for name, on in rule.in_use(settings).items() if on] for rule in SCORE_RULES}
    rules = tuple(rule for rule, names in switches.items() if names)
    operands = _IDLE_OPERANDS | {"min_keep": OPERANDS["min_keep"].compute(settings)}
    for declared in (*(each.operands for each in chosen), *(rule.operands for rule in rules)):
        operands.update((name, operand.compute(settings)) for name, operand in declared.items())
    scoring = frozenset(name for names in switches.values() for name in names)
    return Recipe(rules, scoring, tuple(_until_first(list(chosen.values()))), operands)


def recipe_of(settings: Settings) -> Recipe:
    return derived(settings, _derive)
