"""What a set of parameters asks of a step, which decides the launches."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from .errors import ParameterError
from .operands import active_stages, operands_of
from .params import SamplingParams

PENALTIES = frozenset({"repetition_penalty", "frequency_penalty", "presence_penalty"})
SEARCHES = frozenset({"dry_multiplier", "no_repeat_ngram_size", "bad_words_ids"})  # these read the history
TALLIED = PENALTIES | {"logit_bias", "min_tokens"}  # these look tokens up in the tally
RESCORING = frozenset({"guidance_scale", "round_bf16"})  # these change every score
_LEAST_BAD_WORDS = 1024  # a batch that allows any has room for this many


class Features(NamedTuple):
    scoring: frozenset[str] = frozenset()  # the parameters in use that change scores
    race: bool = False  # some row can be drawn by `races`' shortcut
    candidates: int = 1  # about how many of the best tokens a row looks at
    top_n: int = -1
    logprob_modes: frozenset[str] = frozenset()
    bad_words: int = 0


def filters_of(params: SamplingParams) -> tuple[str, ...]:
    return tuple(stage for stage in active_stages(params) if stage != "temperature")


def races(params: SamplingParams) -> bool:
    """Whether to find the unfiltered winner first and then test it, since no filter bounds the candidates."""
    filters = filters_of(params)
    return (
        filters in ((), ("top_p",), ("top_p", "min_p"))
        and params.top_p >= 0.01
        and (params.min_keep == 1 or not filters)
        and 1e-6 <= params.temperature <= 1e6
        and (params.logprobs is None or params.logprobs_mode == "raw")
    )


@lru_cache(maxsize=1024)
def features_of(params: SamplingParams) -> Features:
    operands, stages = operands_of(params), active_stages(params)
    in_use = {
        "guidance_scale": params.guidance_scale != 1,
        "round_bf16": params.round_bf16,
        "logit_bias": params.logit_bias,
        "repetition_penalty": operands.penalty_window and params.repetition_penalty != 1,
        "frequency_penalty": operands.penalty_window and params.frequency_penalty,
        "presence_penalty": operands.penalty_window and params.presence_penalty,
        "dry_multiplier": operands.dry_window,
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words_ids": params.bad_words_ids,
        "no_repeat_ngram_size": operands.ngram,
        "min_tokens": operands.min_tokens,
    }
    return Features(
        scoring=frozenset(name for name, used in in_use.items() if used),
        race=races(params),
        candidates=1 if stages == ("first",) else operands.top_k if "top_k" in stages else 64,
        top_n=-1 if params.logprobs is None else params.logprobs,
        logprob_modes=frozenset(() if params.logprobs is None else (params.logprobs_mode,)),
        bad_words=len(params.bad_words_ids) and max(len(params.bad_words_ids), _LEAST_BAD_WORDS),
    )


def merged(all_features: Iterable[Features]) -> Features:
    distinct = {Features(), *all_features}
    return Features(
        scoring=frozenset().union(*(features.scoring for features in distinct)),
        race=any(features.race for features in distinct),
        candidates=max(features.candidates for features in distinct),
        top_n=max(features.top_n for features in distinct),
        logprob_modes=frozenset().union(*(features.logprob_modes for features in distinct)),
        bad_words=max(features.bad_words for features in distinct),
    )


def check_within(features: Features, pinned: Features) -> None:
    """Refuses, by name, a parameter that a batch has no launches for. Any filter is welcome."""
    beyond = sorted(features.scoring - pinned.scoring - (PENALTIES if pinned.scoring & PENALTIES else set()))
    if features.bad_words > pinned.bad_words:
        beyond.append("bad_words_ids")
    if features.top_n > pinned.top_n:
        beyond.append("logprobs")
    if not features.logprob_modes <= pinned.logprob_modes:
        beyond.append("logprobs_mode")
    if beyond:
        name = beyond[0]
        raise ParameterError(
            name, f"this {name} goes beyond the batch's `like`; make a batch whose `like` includes it"
        )
