"""What some settings come to: the rules in use, the stages in order, and their operands."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

from .declared import OPERANDS, RULES
from .derivation import derived
from .filters import FILTERS, temperature, xtc
from .own_stages.evaluation import stage_of
from .own_stages.programs import OwnStage
from .running.declaration import RunningRule
from .score_rule import ScoreRule
from .scoring import SCORE_RULES
from .settings import Settings, stage_order
from .stages import FIRST, Filter, Stage

_NEUTRAL = Settings()
# A rule that is not in use has operands of 0, and so an empty window.
_IDLE_OPERANDS = (
    {name: operand.compute(_NEUTRAL) for name, operand in OPERANDS.items()}
    | {name: 0 for rule in SCORE_RULES for name in rule.operands}
    | {name: 0 for rule in RULES for name in rule.operands}
)


@dataclass(eq=False)
class Recipe:
    score_rules: tuple[ScoreRule, ...]
    scoring: frozenset[str]  # the fields that switch those rules on
    stages: tuple[Stage, ...]  # those that can change anything
    operands: dict[str, Any]
    filters: tuple[Stage, ...]  # the stages that look at the tokens
    first_count: int  # the most tokens that the first filter keeps, ties aside, if it counts; else 0
    own_stages: tuple[OwnStage, ...]  # those among the stages, in their order
    running: RunningRule | None
    rare: frozenset[str]  # the fields in use that need kernels or variants of their own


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
    used: list[Filter] = []
    own = {each.name: each for each in settings.stages}
    for name in stage_order(settings):
        if name in own:
            chosen.append(stage_of(own[name]))
        elif stage := FILTERS[name].choose(settings):
            chosen.append(stage)
            used.append(FILTERS[name])
    others = [rule for rule in RULES if rule.in_use(settings)]
    running = next((rule for rule in others if isinstance(rule, RunningRule)), None)
    for rule in SCORE_RULES:
        switches = rule.in_use(settings)
        if any(switches.values()):
            rules.append(rule)
            scoring += compress(switches, switches.values())
    for declared in [each.operands for group in (used, rules, others) for each in group]:
        for name, operand in declared.items():
            operands[name] = operand.compute(settings)
    chosen = _until_first(chosen)
    own_stages = tuple([own[stage.name] for stage in chosen if stage.rare and stage.name in own])
    rare = [rule.name for rule in others] + ["stages"] * bool(own_stages)
    rare += ["xtc_protected_ids"] * (xtc.SPARING in chosen)
    stages = (*chosen, running.stage) if running else tuple(chosen)
    filters = tuple([stage for stage in stages if stage is not temperature.FIXED])
    first_count = int(filters[0].at_most(operands)) if filters and filters[0].at_most else 0
    return Recipe(
        tuple(rules),
        frozenset(scoring),
        stages,
        operands,
        filters,
        first_count,
        own_stages,
        running,
        frozenset(rare),
    )


def recipe_of(settings: Settings) -> Recipe:
    return derived(settings, _derive)
