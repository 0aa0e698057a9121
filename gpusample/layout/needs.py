"""What some settings need of a step, which decides its launches and its scratch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from ..errors import ParameterError
from ..rules.amendments import AMENDMENTS
from ..rules.derivation import derived
from ..rules.filters import min_p, top_p
from ..rules.recipe import recipe_of
from ..rules.running import RUNNING_RULES
from ..rules.settings import Settings
from ..rules.stages import FIRST, Ask
from .scratch import FEW_CANDIDATES
from .steps import usual_stages

PENALTIES = frozenset({"repetition_penalty", "frequency_penalty", "presence_penalty"})
SEARCHES = frozenset({"dry_multiplier", "no_repeat_ngram_size", "bad_words_ids"})  # these read the history
# These give a token an entry in the count table, whatever the history.
LISTED = frozenset({"logit_bias", "sequence_bias", "begin_suppress_ids", "min_tokens", "min_tokens_ids"})
COUNTED = PENALTIES | LISTED
RESCORING = frozenset({"guidance_scale", "round_bf16"})  # these change every score
AMENDING = frozenset(rule.name for rule in AMENDMENTS)  # these need the amend kernel
RUNNING = frozenset(rule.name for rule in RUNNING_RULES)
MOST_CANDIDATES = 2048  # that fit in shared memory, on any device
_LEAST_BAD_WORDS = 1024  # a batch that allows any has room for this many
_MOST_KINDS = 1024
_PRUNED = Ask.CUT | Ask.PROPOSED | Ask.NEAR


class Route(IntEnum):
    """The kernel that should draw a row. Whatever a shortcut cannot finish, the general kernel does."""

    FEW = auto()  # bounded, in its smallest variant
    MANY = auto()  # bounded
    RACE = auto()
    CHAIN = auto()


BOUNDED = frozenset({Route.FEW, Route.MANY})


class LongPasses(NamedTuple):
    """About how many totals and draws `chain` would take over a whole row."""

    route: Route
    usually: int
    with_total: int  # where the call wants the survivors' total


@dataclass(frozen=True, eq=False, slots=True)
class Needs:
    """Equal needs are one object as a rule, since a call hashes those of all its rows."""

    scoring: frozenset[str]  # the fields in use that change scores
    routes: frozenset[Route]
    candidates: int  # about how many of the best tokens a row looks at
    top_n: int
    logprob_modes: frozenset[str]
    bad_words: int
    rare: frozenset[str]  # the fields in use that need kernels or variants of their own
    id_n: int  # logprob_token_ids
    long_passes: frozenset[LongPasses]


_needs = lru_cache(maxsize=_MOST_KINDS)(Needs)


def _logprob_modes(settings: Settings) -> frozenset[str]:
    asks = settings.logprobs is not None or settings.logprob_token_ids
    return frozenset([settings.logprobs_mode] if asks else [])


def _route(settings: Settings) -> Route:
    recipe = recipe_of(settings)
    filters, count = recipe.filters, recipe.first_count
    if 0 < count <= FEW_CANDIDATES // 2 and usual_stages(recipe):  # the rest is for ties, and a loose bound
        return Route.FEW
    if 0 < count <= MOST_CANDIDATES or (filters[:1] == (min_p.STAGE,) and settings.min_keep == 1):
        return Route.MANY if usual_stages(recipe) else Route.CHAIN
    races = (
        filters in ((), (top_p.STAGE,), (top_p.STAGE, min_p.STAGE))
        and settings.top_p >= 0.01
        and (settings.min_keep == 1 or not filters)
        and 1e-6 <= settings.temperature <= 1e6
        and "processed" not in _logprob_modes(settings)
    )
    return Route.RACE if races else Route.CHAIN


def _long_passes(settings: Settings, route: Route) -> LongPasses:
    totals = 0
    for stage in recipe_of(settings).stages:
        if not stage.at_most:
            totals += sum(bool(step.asks) and not step.asks & _PRUNED for step in stage.steps)
        if not stage.keeps_most:
            return LongPasses(route, totals, totals)
    wants_total = settings.mirostat_tau or "processed" in _logprob_modes(settings)
    return LongPasses(route, totals + bool(wants_total) + 1, totals + 2)


def _derive(settings: Settings) -> Needs:
    recipe, words, route = recipe_of(settings), len(settings.bad_words_ids), _route(settings)
    counts = (
        stage.at_most(recipe.operands) for stage in recipe.stages if stage.at_most and stage is not FIRST
    )
    return _needs(
        scoring=recipe.scoring,
        routes=frozenset([route]),
        candidates=1 if recipe.stages == (FIRST,) else next(counts, 64),
        top_n=-1 if settings.logprobs is None else settings.logprobs,
        logprob_modes=_logprob_modes(settings),
        bad_words=words and max(words, _LEAST_BAD_WORDS),
        rare=recipe.rare,
        id_n=len(settings.logprob_token_ids),
        long_passes=frozenset([_long_passes(settings, route)]),
    )


def needs_of(settings: Settings) -> Needs:
    return derived(settings, _derive)


@lru_cache(maxsize=_MOST_KINDS)
def merged(distinct: frozenset[Needs]) -> Needs:
    return _needs(
        scoring=frozenset().union(*(needs.scoring for needs in distinct)),
        routes=frozenset().union(*(needs.routes for needs in distinct)),
        candidates=max((needs.candidates for needs in distinct), default=1),
        top_n=max((needs.top_n for needs in distinct), default=-1),
        logprob_modes=frozenset().union(*(needs.logprob_modes for needs in distinct)),
        bad_words=max((needs.bad_words for needs in distinct), default=0),
        rare=frozenset().union(*(needs.rare for needs in distinct)),
        id_n=max((needs.id_n for needs in distinct), default=0),
        long_passes=frozenset().union(*(needs.long_passes for needs in distinct)),
    )


def check_within(needs: Needs, pinned: Needs) -> None:
    """Refuses, by name, a parameter that a batch has no launches for. Any built-in filter is welcome."""
    beyond = sorted(needs.scoring - pinned.scoring - (PENALTIES if pinned.scoring & PENALTIES else set()))
    beyond += sorted(needs.rare - pinned.rare)
    if needs.id_n > pinned.id_n:
        beyond.append("logprob_token_ids")
    if needs.bad_words > pinned.bad_words:
        beyond.append("bad_words_ids")
    if needs.top_n > pinned.top_n:
        beyond.append("logprobs")
    if not needs.logprob_modes <= pinned.logprob_modes:
        beyond.append("logprobs_mode")
    if beyond:
        name = beyond[0]
        raise ParameterError(
            name, f"this {name} goes beyond the batch's `like`; make a batch whose `like` includes it"
        )
