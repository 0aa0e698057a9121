"""Parameters as the float32 and integer values that every backend computes with.

Devices disagree on division, roots and logarithms, so those of parameters are taken here, once.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .limits import MAX_MATCH
from .params import SamplingParams, stage_order

UNBOUNDED = (1 << 31) - 1
_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
# The deviation is computed to about this precision; a token exactly on the threshold must stay.
_SIGMA_SLACK = 1 + 2**-19


class Operands(NamedTuple):
    guidance: np.float32
    repetition: np.float32
    inverse_repetition: np.float32
    log2_repetition: np.float32
    frequency: np.float32
    presence: np.float32
    penalty_window: int  # 0 when no penalty is on
    dry_multiplier: np.float32
    log2_dry_base: np.float32
    dry_allowed: int
    dry_window: int  # 0 when DRY is off
    ngram: int
    min_tokens: int
    scale: np.float32
    temperature: np.float32
    dynatemp_low: np.float32
    dynatemp_span: np.float32
    dynatemp_exponent: np.float32
    sigmas: np.float32
    top_k: int
    top_p: int  # in units of 2^-32
    log_min_p: np.float32
    typical_p: int  # in units of 2^-32
    epsilon: np.float32
    eta: np.float32
    sqrt_eta: np.float32
    xtc_probability: np.float32
    xtc_threshold: np.float32
    min_keep: int


def finite(value: float) -> np.float32:
    """The nearest float32 that is neither infinite nor subnormal."""
    return np.float32(0 if abs(value) < _SMALLEST else max(-_LARGEST, min(value, _LARGEST)))


def _positive(value: float) -> np.float32:
    return finite(max(value, _SMALLEST))


def _fraction(value: float) -> int:
    # Rounded down, so that 0.6 of five equal tokens is three of them.
    return min(int(value * 2**32), 2**32 - 1)


def _window(length: int | None, in_use: bool) -> int:
    return min(UNBOUNDED if length is None else length, UNBOUNDED) if in_use else 0


@lru_cache(maxsize=1024)
def operands_of(params: SamplingParams) -> Operands:
    temperature = params.temperature or 1.0
    low = max(0.0, params.temperature - params.dynatemp_range)
    penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    return Operands(
        guidance=finite(params.guidance_scale),
        repetition=_positive(params.repetition_penalty),
        inverse_repetition=_positive(1 / params.repetition_penalty),
        log2_repetition=finite(math.log2(params.repetition_penalty)),
        frequency=finite(params.frequency_penalty),
        presence=finite(params.presence_penalty),
        penalty_window=_window(params.penalty_window, bool(penalised)),
        dry_multiplier=finite(params.dry_multiplier),
        log2_dry_base=finite(math.log2(params.dry_base)),
        dry_allowed=min(params.dry_allowed_length, MAX_MATCH + 1),
        dry_window=_window(params.dry_window, params.dry_multiplier > 0),
        ngram=params.no_repeat_ngram_size,
        min_tokens=min(params.min_tokens, 2**32 - 1) if params.stop_token_ids else 0,
        scale=_positive(1 / temperature),
        temperature=_positive(temperature),
        dynatemp_low=finite(low),
        dynatemp_span=finite(params.temperature + params.dynatemp_range - low),
        dynatemp_exponent=finite(params.dynatemp_exponent),
        sigmas=finite(params.top_n_sigma * _SIGMA_SLACK),
        top_k=max(0, min(params.top_k, UNBOUNDED)),
        top_p=_fraction(params.top_p),
        log_min_p=finite(math.log(params.min_p or 1.0)),
        typical_p=_fraction(params.typical_p),
        epsilon=finite(params.epsilon_cutoff),
        eta=finite(params.eta_cutoff),
        sqrt_eta=finite(math.sqrt(params.eta_cutoff)),
        xtc_probability=finite(params.xtc_probability),
        xtc_threshold=finite(params.xtc_threshold),
        min_keep=min(params.min_keep, UNBOUNDED),
    )


@lru_cache(maxsize=1024)
def active_stages(params: SamplingParams) -> tuple[str, ...]:
    """The stages that can change anything, in order.

    Besides the names of `order` there are "dynatemp", and "first", which keeps the first in rank.
    """
    special = {
        "temperature": "dynatemp"
        if params.dynatemp_range
        else "temperature"
        if params.temperature
        else "first",
        "top_k": "first" if params.top_k == 1 else "top_k",
    }
    in_use = {
        "temperature": params.temperature != 1 or params.dynatemp_range > 0,
        "top_n_sigma": params.top_n_sigma > 0,
        "top_k": params.top_k > 0,
        "top_p": params.top_p < 1,
        "min_p": params.min_p > 0,
        "typical_p": params.typical_p < 1,
        "epsilon_cutoff": params.epsilon_cutoff > 0,
        "eta_cutoff": params.eta_cutoff > 0,
        "xtc": params.xtc_probability > 0,
    }
    stages = [special.get(name, name) for name in stage_order(params) if in_use[name]]
    if "first" in stages:
        # Only two stages can drop the best token; what follows the last of them decides nothing.
        stages = stages[: stages.index("first")]
        while stages and stages[-1] not in ("typical_p", "xtc"):
            stages.pop()
        stages.append("first")
    return tuple(stages)
