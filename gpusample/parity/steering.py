"""Rules that steer by the history or by a running value, and logprobs of chosen ids."""

from functools import partial

import numpy as np

from . import inputs
from .filters import special_rows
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
    edits,
    in_a_batch,
    open_all,
    steps,
    turnover,
    verification,
)
from .trial import Case, Settings, Trial, seeded

_PROCESSED: Settings = {"logprobs": 2, "logprobs_mode": "processed"}
_THINKING: Settings = {"thinking_start_ids": [F, 9], "thinking_end_ids": [77]}
_XTC: Settings = {"xtc_probability": 1, "xtc_threshold": 0.03}

RULES: dict[str, list[Settings]] = {
    "sequence-bias": [
        {"sequence_bias": [([A, B, C], 2.5), ([B, C], -1), ([C], 0.25), ([D, C], -INF), ([B, C], 0.1)]},
        {"sequence_bias": [([B, 500], 30), ([500, 501], 30), ([*PROMPT, 7], 40), ([9, *PROMPT, 8], 50)]},
        {"sequence_bias": [([x, y], (x % 7 - y % 5) / 2) for x in LIKELY for y in LIKELY], **_PROCESSED},
        {"sequence_bias": [([B, D], 1e30), ([D], 1e30)], "logit_bias": {D: -1e30}, "repetition_penalty": 1.4},
        {"begin_suppress_ids": [*LIKELY, 5000]},
        {"begin_suppress_ids": [A, D], "sequence_bias": [([B, D], 9), ([A, D], 3)], "logit_bias": {A: 2}},
        {"begin_suppress_ids": [1], "allowed_token_ids": [1, 2], "stop_token_ids": [2], "min_tokens": 3},
        {"begin_suppress_ids": [1], "allowed_token_ids": [1]},
        {"min_tokens_ids": LIKELY, "min_tokens": 3, "begin_suppress_ids": [A, 7], "logit_bias": {7: 9, B: 1}},
        {"min_tokens_ids": [A], "min_tokens": 2**40, "sequence_bias": [([B, A], 9)], "stop_token_ids": [C]},
        {"min_tokens_ids": LIKELY, "begin_suppress_ids": [A]},
    ],
    "forced": [
        {"forced_ids": {0: 5, 2: A, 3: 1300, 9: 6}},
        {"forced_ids": {0: 5, 1: 6}, "allowed_token_ids": [7], "bad_words_ids": [[7]], "logprobs": 2},
        {"forced_ids": {1: D, 4: D}, "stop_token_ids": [D], "min_tokens": 9},
        {"forced_ids": dict.fromkeys(range(0, 40, 2), C), **_PROCESSED, "logprob_token_ids": [A, C]},
        {"forced_ids": {1: 8, 2: 8}, "repetition_penalty": 1.5, "logit_bias": {8: 9}, "logprobs": 0},
        {"forced_ids": {1: 8, 3: 9}, "mirostat_tau": 2, "mirostat_eta": 0.5},
        {"forced_ids": {1: 8, 3: 9}, "adaptive_target": 0.3},
        {},
    ],
    "thinking": [
        *({**_THINKING, "thinking_budget": budget} for budget in (0, 2, 6)),
        {**_THINKING, "thinking_budget": 1, "thinking_closing_ids": [A, B, A, B, 5, 77], "logprobs": 1},
        {"thinking_budget": 1, "thinking_start_ids": [A], "thinking_end_ids": [B, C]},
        {"thinking_budget": 2, "thinking_start_ids": [D], "thinking_end_ids": [E], "forced_ids": {1: D}},
        {"thinking_budget": 0, "thinking_start_ids": [A, B], "thinking_end_ids": [B, 6], **_PROCESSED},
        {"thinking_budget": 0, "thinking_start_ids": [444], "thinking_end_ids": [B]},
    ],
    "loops": [
        {"loop_max_period": 1, "loop_count": 2},
        {"loop_max_period": 256, "allowed_token_ids": [A, B]},
        {"loop_max_period": 4, "loop_min_period": 2, "loop_count": 2, "allowed_token_ids": [A, B]},
        {"loop_max_period": 3, "min_tokens": 5, "allowed_token_ids": [C]},
        {"loop_max_period": 9, "loop_count": 2, "forced_ids": dict(enumerate([4, 5, 6] * 3))},
        {"loop_max_period": 1, "loop_count": 2, "forced_ids": {0: B, 1: B, 2: B}, "stop_token_ids": [E]},
        {"loop_max_period": 2, "loop_count": 128, "allowed_token_ids": [A]},
        {},
    ],
    "long-breakers": [
        {"dry_multiplier": 2, "dry_allowed_length": 1, **more}
        for more in (
            {"dry_breaker_sequences": [[9, A]]},
            {"dry_breaker_sequences": [[x, y] for x in LIKELY for y in LIKELY[:2]]},
            {"dry_breaker_sequences": [[F, 9, A, B], [9, A, B], [C, C], [D], [E, E, E, E]]},
            {"dry_breaker_sequences": [[9, A, B]], "dry_window": 2},
            {"dry_breaker_sequences": [[C, F, 9, A]], "dry_window": 13, "dry_breaker_ids": [E]},
            {"dry_breaker_sequences": [[7, *PROMPT], [A, B]], "no_repeat_ngram_size": 3},
            {"dry_breaker_sequences": [[A, B]], "dry_multiplier": 0, "no_repeat_ngram_size": 2},
            {},
        )
    ],
    "xtc-protected": [
        *({**_XTC, "xtc_protected_ids": ids} for ids in ([A], [F], [5, 5000], [B, C], LIKELY)),
        {**_XTC, "xtc_protected_ids": [D], "order": ["xtc"], **_PROCESSED},
        {**_XTC, "xtc_protected_ids": [E], "xtc_threshold": 0},
        {**_XTC, "xtc_protected_ids": [A], "xtc_probability": 0.5},
    ],
    "mirostat": [
        *({"mirostat_tau": tau} for tau in (0, 0.5, 2, 5, 1e30)),
        {"mirostat_tau": 3, "mirostat_eta": 1.5, **_PROCESSED},
        {"mirostat_tau": 1, "mirostat_eta": 0, "repetition_penalty": 1.3, "min_keep": 4},
        {"mirostat_tau": 1, "mirostat_eta": 1e30, "stop_token_ids": [E]},
        {},
        {"mirostat_tau": 4, "logprobs": 1},
    ],
    "adaptive-p": [
        *({"adaptive_target": target} for target in (0, 0.05, 0.3, 0.7, 1)),
        {"adaptive_target": 0.2, "adaptive_decay": 0, **_PROCESSED, "logprob_token_ids": [A, 5]},
        {"adaptive_target": 0.5, "adaptive_decay": 0.99, "dry_multiplier": 1},
        {"mirostat_tau": 2},
        {},
        {"adaptive_target": 0.4, "logprobs": 1},
    ],
    "chosen-logprobs": [
        {"logprob_token_ids": [A]},
        {"logprob_token_ids": [*LIKELY, 5, A], "logprobs": 3},
        {"logprob_token_ids": range(0, 1280, 5), "logprobs_mode": "processed"},
        {"logprob_token_ids": LIKELY, **_PROCESSED, "repetition_penalty": 1.3, "bad_words_ids": [[C]]},
        {"logprobs": 1},
        {},
        {"logprob_token_ids": [D], "stop_token_ids": LIKELY},
        {"logprob_token_ids": [D], "forced_ids": {1: 5}},
    ],
}
_PICKED = 2, 3, 3, 1, 1, 0, 5, 5, 1
_ONE_OF_EACH = [rules[index] for rules, index in zip(RULES.values(), _PICKED, strict=True)]
_RUNNING = [*RULES["mirostat"][2:6], *RULES["adaptive-p"][2:]]


def _chat(trial: Trial) -> None:
    """With only top-k rows, and one rule in a call, a GPU runs its smallest kernels."""
    for rules in RULES.values():
        chat = {"top_k": 20, "top_p": 0.99, "min_p": 0, "typical_p": 1, "top_n_sigma": 0, "dynatemp_range": 0}
        chat |= {"epsilon_cutoff": 0, "eta_cutoff": 0}
        sampler = trial.sampler(WIDTH)
        sequences = open_all(sampler, [{**chat, **rule, "order": (), "logprobs": None} for rule in rules[:5]])
        advance(trial, sampler, sequences, 300, 4)


def _awkward_rows(trial: Trial) -> None:
    ties = [np.zeros((1, WIDTH), np.float32), inputs.levels(13, 1, WIDTH, 24)]
    logits = np.vstack([special_rows(WIDTH), *ties])
    for params in seeded(
        [
            {"mirostat_tau": 3},
            {"adaptive_target": 0.4},
            {"adaptive_target": 0.1, "top_k": 5},
            {"forced_ids": {0: 1}, "logprob_token_ids": [0, 1, 3, 1300]},
            {"logprob_token_ids": [0, 1, 3, 1300]},
            {**_XTC, "xtc_threshold": 0.0005, "xtc_protected_ids": [1299]},
        ]
    ):
        trial.every_way(logits, [params] * len(logits))


def _far_back(trial: Trial) -> None:
    """Markers and loops at the far end of what a workgroup reads at once."""
    sampler, filler = trial.sampler(WIDTH), np.array(LIKELY[:4])[inputs.integers(310, 40_001, 4)].tolist()
    thinking = seeded([{**_THINKING, "thinking_budget": budget} for budget in (39_000, 40_002)])
    prompts = ([F, 9, *filler], [F, 9, 77, *filler], [77, F, 9, *filler[:8191], 77, *filler], filler)
    sequences = [sampler.add(params, prompt) for params in thinking for prompt in prompts]
    block = inputs.integers(311, 256, WIDTH).tolist()
    for params in seeded([{"loop_count": count} for count in (3, 4)], loop_max_period=256):
        looping = params.replace(allowed_token_ids=block[-1:])
        sequences.append(sampler.add(looping, block, tokens=(block * 3)[:-1]))
    advance(trial, sampler, sequences, 312, 3)


CASES: dict[str, Case] = {
    **{name: partial(steps, rules) for name, rules in RULES.items()},
    **{f"verify-{name}": partial(verification, rules, False) for name, rules in RULES.items()},
    **{
        f"verify-probs-{name}": partial(verification, RULES[name], True)
        for name in ("forced", "mirostat", "adaptive-p")
    },
    "accept-rewind-fork": partial(edits, _ONE_OF_EACH + _RUNNING),
    "update-restore-suspend": partial(turnover, _RUNNING),
    "batch": partial(in_a_batch, _ONE_OF_EACH[1:3] + _ONE_OF_EACH[6:8]),
    "chat": _chat,
    "awkward-rows": _awkward_rows,
    "far-back": _far_back,
}
