# Generated from the rules' fields by `python -m gpusample.codegen`. Do not edit.
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .own_stages.programs import OwnStage

@dataclass(frozen=True, kw_only=True)
class AllFields:
    temperature: float = 1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_h: float | None = None
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_protected_ids: Sequence[int] = ()
    min_keep: int = 1
    order: Sequence[str] = ()
    stages: Sequence[OwnStage] = ()
    guidance_scale: float = 1.0
    round_bf16: bool = False
    logit_bias: Mapping[int, float] | None = None
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    repetition_penalty: float = 1.0
    repetition_compounds: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int | None = None
    penalize_prompt: Literal["repetition", "all", "none"] = "repetition"
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_window: int | None = None
    dry_breaker_ids: Sequence[int] = ()
    dry_breaker_sequences: Sequence[Sequence[int]] = ()
    allowed_token_ids: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    begin_suppress_ids: Sequence[int] = ()
    min_tokens_ids: Sequence[int] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    forced_ids: Mapping[int, int] | None = None
    thinking_budget: int | None = None
    thinking_start_ids: Sequence[int] = ()
    thinking_end_ids: Sequence[int] = ()
    thinking_closing_ids: Sequence[int] | None = None
    loop_max_period: int = 0
    loop_min_period: int = 1
    loop_count: int = 3
    adaptive_target: float | None = None
    adaptive_decay: float = 0.9
    mirostat_tau: float | None = None
    mirostat_eta: float = 0.1
    seed: int | None = None
    logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    logprob_token_ids: Sequence[int] = ()
