"""Sequences over many steps: penalties, DRY, bans, stopping, edits and speculative decoding."""

from functools import partial

import numpy as np

from . import inputs
from .filters import ASSORTED
from .inputs import INF
from .scenarios import (
    LIKELY,
    PROMPT,
    WIDTH,
    A,
    B,
    C,
    D,
    E,
    F,
    advance,
    drafts_for,
    edits,
    in_a_batch,
    likely_logits,
    open_all,
    steps,
    turnover,
    verification,
)
from .trial import Case, Settings, Trial, seeded

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4}

RULES: dict[str, list[Settings]] = {
    "penalties": [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.8},
        {"repetition_penalty": 1.1, "repetition_compounds": True},
        {"frequency_penalty": 0.5},
        {"presence_penalty": -0.7},
        *({**PENALTIES, "penalize_prompt": rule} for rule in ("repetition", "all", "none")),
        {"repetition_penalty": 1e30, "repetition_compounds": True, "frequency_penalty": -3e38},
        {},
    ],
    "penalty-windows": [
        {**PENALTIES, "penalty_window": window, "penalize_prompt": rule}
        for window in (0, 1, 5, 20)
        for rule in ("repetition", "all", "none")
    ],
    "dry": [
        {"dry_multiplier": 0.8},
        {"dry_multiplier": 0.3, "dry_allowed_length": 1},
        {"dry_multiplier": 2, "dry_allowed_length": 3, "dry_base": 1},
        {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_window": 7},
        {"dry_multiplier": 1, "dry_window": 0},
        {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_breaker_ids": [C, E, 5000]},
        {"dry_multiplier": 1e30, "dry_base": 1e30},
        {"dry_multiplier": 0.8, **PENALTIES, "logit_bias": {C: 1, D: -INF}},
    ],
    "bans": [
        *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 256)),
        {"bad_words_ids": [[A, B, C], [B, D], [E], [A, A], [C, 5000], [*PROMPT, F], [9, *PROMPT, A]]},
        {"no_repeat_ngram_size": 1, "allowed_token_ids": [A, 1, 2, 3]},
        {"no_repeat_ngram_size": 2, "dry_multiplier": 1, "bad_words_ids": [[B, F]], **PENALTIES},
    ],
    "stopping": [
        {"stop_token_ids": LIKELY},
        *({"stop_token_ids": LIKELY, "min_tokens": count} for count in (1, 4, 100)),
        {"stop_token_ids": [A, B, 5000]},
        {"stop_token_ids": [C], "min_tokens": 5, "allowed_token_ids": [C]},
        {"stop_token_ids": [C], "min_tokens": 5, "allowed_token_ids": [C, 1, 2], "no_repeat_ngram_size": 1},
        {"stop_token_ids": [D, E], "min_tokens": 2, "logprobs": 2, **PENALTIES},
    ],
}
_MIXED: list[Settings] = [
    {},
    PENALTIES,
    {**PENALTIES, "penalty_window": 4, "penalize_prompt": "all", "logprobs": 3},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_window": 12},
    {"no_repeat_ngram_size": 2, "logprobs": 2, "logprobs_mode": "processed"},
    {"bad_words_ids": [[A, B], [C, C], [D, E, F]], "repetition_penalty": 1.1, "repetition_compounds": True},
    {"stop_token_ids": [A, D], "min_tokens": 3},
    {**PENALTIES, "penalty_window": 2, "penalize_prompt": "none"},
]


def _shifted(trial: Trial) -> None:
    """Ids are not columns, and part of the history lies on either side of the vocabulary."""
    sampler = trial.sampler(WIDTH, vocab_start=31)
    sequences = open_all(sampler, _MIXED, (*PROMPT, 62, 63, 31, 1331, 1332, 62, 63))
    for key in (120, 124):
        advance(trial, sampler, sequences, key, 4)


def _long(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    rules: list[Settings] = [
        {"dry_multiplier": 0.01, "dry_base": 1.02},
        {"dry_multiplier": 0.5, "dry_base": 1.01, "dry_window": 200, "dry_breaker_ids": [9]},
        {"no_repeat_ngram_size": 256},
        {
            "frequency_penalty": 0.001,
            "penalize_prompt": "all",
            "penalty_window": 1500,
            "repetition_penalty": 1.2,
        },
        {"bad_words_ids": [[A] * 256, [*[A, B, C] * 85, A]]},
    ]
    prompts = (
        [A] * 700,
        [A, B, C] * 900,
        inputs.integers(130, 3000, WIDTH),
        [A, B] * 300 + [9] + [A, B] * 40,
    )
    advance(trial, sampler, [each for prompt in prompts for each in open_all(sampler, rules, prompt)], 131, 3)


def _all_top_k(trial: Trial) -> None:
    """With no row that races, as in most chat, a GPU runs trimmed kernels."""
    sampler = trial.sampler(WIDTH)
    rules = [{**rule, "top_k": 20} for rule in (*_MIXED, *RULES["dry"], *RULES["bans"], *RULES["stopping"])]
    sequences, rows = open_all(sampler, rules), len(rules)
    for key in range(200, 204):
        mask = inputs.mask_words(inputs.integers(key, (rows, WIDTH), 12) > 0)
        trial.step(sampler, likely_logits(key, rows), sequences)
        trial.step(sampler, likely_logits(key + 4, rows), sequences, mask=mask)
    logits = likely_logits(208, rows * 4).reshape(rows, 4, WIDTH)
    trial.verify(sampler, logits, sequences, drafts_for(sampler, sequences, logits, 208))
    trial.histories(sequences)


def _tokens_only(trial: Trial) -> None:
    """The same without logprobs, in each type, which takes the smallest kernels that have the rules."""
    sampler = trial.sampler(WIDTH)
    rules = [{**rule, "top_k": 20, "logprobs": None} for rule in (*_MIXED, *RULES["dry"])]
    sequences, rows = open_all(sampler, rules), len(rules)
    for key, dtype in enumerate(("float32", "float16", "bfloat16") * 2, 210):
        mask = inputs.mask_words(inputs.integers(key, (rows, WIDTH), 12) > 0)
        trial.step(sampler, inputs.as_type(likely_logits(key, rows), dtype), sequences, mask=mask)
    trial.histories(sequences)


def _verify_wide(trial: Trial) -> None:
    """Flat rows, where the excess over the drafter's distribution is spread over thousands of tokens."""
    sampler, rows, width = trial.sampler(5003), len(ASSORTED), 5003
    sequences = [sampler.add(params) for params in seeded(ASSORTED, guidance_scale=1.5)]
    logits, unconditional = (
        inputs.bell(key, rows * 3, width, 0.25).reshape(rows, 3, width) for key in (190, 191)
    )
    q = inputs.integers(192, (rows, 2, width), 64).astype(np.float32) / 2**17
    drafts = inputs.integers(193, (rows, 2), width)
    trial.verify(sampler, logits, sequences, drafts, draft_probs=q, unconditional=unconditional)


def _verify_longest(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences = open_all(sampler, [_MIXED[2], _MIXED[3]])
    logits = likely_logits(195, 2 * 65).reshape(2, 65, WIDTH)
    forks = [each.fork(each.seed) for each in sequences]
    drafts = np.stack([sampler.step(logits[:, at], forks).tokens for at in range(64)], axis=1)
    trial.verify(sampler, logits, sequences, drafts)
    advance(trial, sampler, sequences, 196)


_TO_VERIFY: dict[str, list[Settings]] = {"plain": [{}] * 10, "mixed": _MIXED, **RULES}

CASES: dict[str, Case] = {
    **{name: partial(steps, rules) for name, rules in RULES.items()},
    "vocab-start": _shifted,
    "long-and-looping": _long,
    "accept-rewind-fork": partial(edits, _MIXED),
    "update-restore-suspend": partial(turnover, _MIXED),
    "batch": partial(in_a_batch, _MIXED),
    **{f"verify-{name}": partial(verification, rules, False) for name, rules in _TO_VERIFY.items()},
    **{f"verify-probs-{name}": partial(verification, _TO_VERIFY[name], True) for name in ("plain", "mixed")},
    "verify-probs-flat": _verify_wide,
    "verify-64-drafts": _verify_longest,
    "all-top-k": _all_top_k,
    "all-top-k-tokens-only": _tokens_only,
}
