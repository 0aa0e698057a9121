"""A row after each rule in use. What a rule does, and what it is called, come from its declaration."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..layout.blocks import stop_token
from ..rules import exact
from ..rules.amendments import AMENDMENTS, forced_token
from ..rules.declared import FIELDS
from ..rules.exact import HUGE, Floats
from ..rules.filters import FILTERS
from ..rules.own_stages.evaluation import stage_of
from ..rules.recipe import recipe_of
from ..rules.row import Row
from ..rules.settings import Settings, stage_order
from ..rules.stages import Stage
from ..rules.survivors import Survivors

LOGITS, NAN_LOGIT, MASK = "logits", "NaN logit", "mask"


class State(NamedTuple):
    """The row after the rule of this name, by column."""

    name: str
    scores: Any  # float64, over the temperature; -inf where dropped
    p: Floats


def _state(name: str, survivors: Survivors, row: Row) -> State:
    scores, p = np.full(len(row.logits), -np.inf), np.zeros(len(row.logits), exact.F)
    if survivors:
        scaled = np.where(
            survivors.scores == HUGE, np.inf, survivors.scores.astype(float) / survivors.temperature
        )
        scores[survivors.columns] = scaled if survivors.attraction is None else survivors.z
        p[survivors.columns] = survivors.probabilities
    return State(name, scores, p)


def _ranked(scores: Floats) -> Survivors:
    columns = exact.rank_order(scores)
    return Survivors(columns, scores[columns])


def _only(name: str, tokens: list[int], row: Row) -> State:
    """Such a token keeps its logit for a score, or gets 0 if it had none."""
    columns = row.columns(tokens)
    scores = exact.sanitize(row.logits[columns])
    return _state(name, Survivors(columns, np.where(scores == -HUGE, exact.F(0), scores)), row)


def _without(settings: Settings, names: Iterable[str]) -> Settings:
    return settings.replace(**{name: FIELDS[name].default for name in names})


def _scored(scores: Floats, row: Row) -> Iterator[tuple[str, Floats]]:
    """A rule may serve several parameters. It runs once for each, with the later ones switched off."""
    for rule in recipe_of(row.settings).score_rules:
        before, names = scores, [name for name, on in rule.in_use(row.settings).items() if on]
        for done, name in enumerate(names, 1):
            settings, scores = _without(row.settings, names[done:]), before.copy()
            rule.apply(scores, replace(row, settings=settings, operands=recipe_of(settings).operands))
            yield name, scores


def _stages(settings: Settings) -> Iterator[tuple[str, Stage]]:
    """Unlike a recipe's, these include the stages that a later greedy one makes needless."""
    own = {each.name: each for each in settings.stages}
    for name in stage_order(settings):
        if name in own:
            yield name, stage_of(own[name])
        elif stage := (declared := FILTERS[name]).choose(settings):
            fields = (field.name for field in declared.fields)
            switches = (
                field for field in fields if declared.choose(_without(settings, [field])) is not stage
            )
            yield next(switches, name), stage


def _filtered(scores: Floats, row: Row) -> Iterator[State]:
    survivors, stages = _ranked(scores), list(_stages(row.settings))
    if running := recipe_of(row.settings).running:
        stages.append((running.name, running.stage))
    for name, stage in stages:
        survivors = stage.reference(survivors, row) if survivors else survivors
        yield _state(name, survivors, row)
    yield from (_state(rule.name, survivors, row) for rule in AMENDMENTS if rule.in_use(row.settings))


def states_of(row: Row, full: bool) -> Iterator[State]:
    """The first is of the logits as read. Rules that the draw would skip are left out."""
    scores = exact.sanitize(row.logits)
    yield _state(LOGITS, _ranked(scores), row)
    if (stop := stop_token(row.settings, row.history, row.prompt_length)) is not None:
        yield _only("stop_token_ids", [stop], row)
        return
    if full:
        yield _only("max_history", [], row)
        return
    if row.mask is not None:
        scores[~row.mask] = -HUGE
        yield _state(MASK, _ranked(scores), row)
    if forced := forced_token(row):
        yield _only(forced[0], [forced[1]], row)
        return
    for name, changed in _scored(scores, row):
        scores = changed
        yield _state(name, _ranked(scores), row)
    yield from _filtered(scores, row)
