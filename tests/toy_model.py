"""A setting for every parameter, and what plain decoding makes of each on a toy model."""

import functools

import numpy as np
from support import CPU, add_all, random_logits

import gpusample as gs
from gpusample import SamplingParams, Status

VOCAB, LENGTH, DRAFTS = 12, 16, 3
PROMPT = [1, 2, 3, 1, 2, 3, 1, 2]
DRY, PENALTY = {"dry_multiplier": 2}, {"repetition_penalty": 1.5}
XTC, DYNAMIC = {"xtc_probability": 0.6}, {"dynatemp_range": 0.8}
MARKERS = {"thinking_start_ids": [2], "thinking_end_ids": [0]}
THINKING = {"thinking_budget": 1, **MARKERS}
REPEATING = {"allowed_token_ids": [1]}
LOOPS = {"loop_max_period": 3, **REPEATING}
# For each field: a value, and the other fields without which it would do nothing.
SETTINGS = {
    "temperature": (0.5, {}),
    "dynatemp_range": (0.8, {}),
    "dynatemp_exponent": (3, DYNAMIC),
    "top_h": (0.6, {}),
    "top_n_sigma": (1, {}),
    "top_k": (2, {}),
    "top_p": (0.6, {}),
    "min_p": (0.3, {}),
    "typical_p": (0.5, {}),
    "epsilon_cutoff": (0.1, {}),
    "eta_cutoff": (0.2, {}),
    "xtc_probability": (0.6, {}),
    "xtc_threshold": (0.03, XTC),
    "min_keep": (4, {"top_p": 0.3}),
    "order": (["top_p"], {"temperature": 2, "top_p": 0.7}),
    "guidance_scale": (1.7, {}),
    "round_bf16": (True, {}),
    "logit_bias": ({2: -np.inf, 5: 2}, {}),
    "repetition_penalty": (1.5, {}),
    "repetition_compounds": (True, PENALTY),
    "frequency_penalty": (0.7, {}),
    "presence_penalty": (1.5, {}),
    "penalty_window": (2, {"frequency_penalty": 1, **PENALTY}),
    "penalize_prompt": ("all", {"frequency_penalty": 0.5, "penalty_window": 10}),
    "dry_multiplier": (2, {}),
    "dry_base": (1.1, DRY),
    "dry_allowed_length": (1, DRY),
    "dry_window": (5, {"dry_allowed_length": 1, **DRY}),
    "dry_breaker_ids": ([2], DRY),
    "allowed_token_ids": ([0, 1, 3, 5, 7], {}),
    "bad_words_ids": ([[2, 3], [1, 2, 1], [3, 1], [4]], {}),
    "no_repeat_ngram_size": (2, {}),
    "stop_token_ids": ([1], {}),
    "min_tokens": (6, {"stop_token_ids": [1, 3]}),
    "seed": (2**64 - 1, {}),
    "logprobs": (1, {}),
    "logprobs_mode": ("raw", {"temperature": 0.5}),
    "xtc_protected_ids": ([1, 2, 3], XTC),
    "stages": ([gs.stage(lambda survivors: survivors.first(2 + survivors.position), name="widening")()], {}),
    "sequence_bias": ([([2, 3], -2), ([3, 1, 2], 1)], {}),
    "dry_breaker_sequences": ([[3, 1]], DRY),
    "begin_suppress_ids": ([3], {}),
    "min_tokens_ids": ([1, 3], {"min_tokens": 3}),
    "forced_ids": ({1: 0, 2: 0, 4: 8}, {}),
    "thinking_budget": (1, MARKERS),
    "thinking_start_ids": ([3], THINKING),
    "thinking_end_ids": ([11, 1], THINKING),
    "thinking_closing_ids": ([3, 3, 0], THINKING),
    "loop_max_period": (3, REPEATING),
    "loop_min_period": (2, LOOPS),
    "loop_count": (2, LOOPS),
    "adaptive_target": (0.2, {}),
    "adaptive_decay": (0.3, {"adaptive_target": 0.2}),
    "mirostat_tau": (1.5, {}),
    "mirostat_eta": (0.8, {"mirostat_tau": 1.5}),
    "logprob_token_ids": ([1, 5], {}),
}
# Logprobs show the smallest change of a score; without them the fastest paths run.
BASES = [{"seed": 5, "logprobs": 3, "logprobs_mode": "processed"}, {"seed": 6}]
ALL_PARAMS = [
    SamplingParams(**base | others | {name: value})
    for base in BASES
    for name, (value, others) in SETTINGS.items()
]
TABLE = random_logits(0, VOCAB, VOCAB) / 2
TABLE[[1, 2, 3], [2, 3, 1]] += 2.5
DRIFT = random_logits(1, 4 * LENGTH, VOCAB) / 4


def model(last, position):
    """A toy model's arguments for `step` or `verify`."""
    mask = np.arange(VOCAB) != 4 + position[..., None] % 8
    return {"logits": TABLE[last] + DRIFT[position], "mask": mask, "unconditional": TABLE.T[last]}


def record_of(result, index, params):
    """One token, and the logprob fields that its request asked for."""
    drawn = [result.tokens[index], *(result.id_logprobs[index].tolist() if params.logprob_token_ids else ())]
    if params.logprobs is None:
        return drawn
    tops = [field[index][: params.logprobs].tolist() for field in (result.top_ids, result.top_logprobs)]
    return [*drawn, result.logprobs[index], result.ranks[index], *tops]


def decode_plainly(all_params):
    """For each sequence, the fields of each token."""
    sampler = gs.Sampler(VOCAB, **CPU)
    sequences, records = add_all(sampler, all_params, PROMPT), [[] for _ in all_params]
    last = np.full(len(all_params), PROMPT[-1])
    for position in range(LENGTH + DRAFTS):
        result = sampler.step(sequences=sequences, **model(last, np.full_like(last, position)))
        last = result.tokens
        for row, sequence in enumerate(sequences):
            if sequence.position > position:
                records[row].append(
                    [*record_of(result, row, all_params[row]), result.status[row] & Status.LOOP]
                )
    return records


@functools.cache
def plain_records():
    return decode_plainly(ALL_PARAMS)
