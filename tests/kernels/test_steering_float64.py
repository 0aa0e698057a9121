"""Whole sequences under the steering rules, step by step against tests/float64_steering.py."""

import math

import float64
import numpy as np
import pytest
from float64_steering import Chain, is_loop

import gpusample as gs
from gpusample import SamplingParams as P

WIDTH, STEPS = 6, 40  # with so few tokens, every pattern occurs
PROMPT = [1, 2, 0, 1]
THINKING = {"thinking_start_ids": [1], "thinking_end_ids": [4, 5]}
DRY = {"dry_multiplier": 0.4, "dry_allowed_length": 1, "dry_base": 1.3}
XTC = {"xtc_probability": 0.8, "xtc_threshold": 0.15}
# A rule's settings, and the others beside it.
CASES = {
    "sequence_bias": (
        {
            "sequence_bias": [
                ([1, 2], 2.0),
                ([2], -0.5),
                ([0, 1, 2], 1.5),
                ([1, 2], 0.25),
                ([3, 3], -math.inf),
            ]
        },
        {"logit_bias": {2: 0.75}, "repetition_penalty": 1.4},
    ),
    "begin_suppress_ids": ({"begin_suppress_ids": [0, 1, 3]}, {"top_k": 4}),
    "min_tokens_ids": ({"min_tokens_ids": [1, 2, 3]}, {"min_tokens": 4}),
    "forced_ids": ({"forced_ids": {0: 5, 3: 2, 4: 2, 17: 0}}, {"bad_words_ids": [[5], [2, 2]], "top_k": 2}),
    "budget": ({"thinking_budget": 3}, THINKING),
    "no budget": ({"thinking_budget": 0}, THINKING | {"thinking_start_ids": [0, 1]}),
    "message": (
        {"thinking_budget": 2},
        THINKING | {"thinking_closing_ids": [2, 2, 3, 2, 4, 5], "min_p": 0.1},
    ),
    "forcing and budget": ({"forced_ids": {2: 3, 9: 0}, "thinking_budget": 1}, THINKING),
    "breakers": ({"dry_breaker_sequences": [[0, 1], [2, 3, 4], [3, 3], [5]]}, DRY | {"dry_breaker_ids": [4]}),
    "breakers in a window": ({"dry_breaker_sequences": [[0, 1], [2, 0], [1, 1, 2]]}, DRY | {"dry_window": 9}),
    "xtc_protected_ids": ({"xtc_protected_ids": [2, 4]}, XTC),
    "loops": ({"loop_max_period": 3, "loop_count": 2}, {"top_k": 2}),
    "late long loops": (
        {"loop_max_period": 256, "loop_min_period": 2, "loop_count": 2},
        {"allowed_token_ids": [0, 1], "min_tokens": 15},
    ),
    "mirostat": ({"mirostat_tau": 1.2, "mirostat_eta": 0.3}, {"temperature": 1.3}),
    "mirostat and forcing": ({"mirostat_tau": 1.0}, THINKING | {"thinking_budget": 3}),
    "adaptive-p": ({"adaptive_target": 0.35, "adaptive_decay": 0.6}, {"temperature": 0.7, "min_p": 0.02}),
    "adaptive-p clamped low": ({"adaptive_target": 0.02, "adaptive_decay": 0}, XTC),
    "adaptive-p clamped high": ({"adaptive_target": 1, "adaptive_decay": 0.99}, {"forced_ids": {2: 1}}),
}


def follow(params, rows, masks=None, functions=None):
    """Returns what the steps gave, after holding each to the definition."""
    chain, seen = Chain(params, PROMPT, functions), []
    with gs.Sampler(rows.shape[1], backend="cpu") as sampler:
        sequence = sampler.add(params, PROMPT)
        for logits, mask in zip(rows, [None] * len(rows) if masks is None else masks, strict=True):
            result = sampler.step(logits, [sequence], mask=mask, return_probs=True)
            wanted = chain.step(logits, mask)
            np.testing.assert_allclose(result.probs[0], wanted, rtol=0, atol=float64.TOLERANCE)
            assert result.tolist() == chain.accepted[-1:]
            assert result.status[0] == gs.Status.LOOP * is_loop(params, chain.accepted)
            seen.append((result.probs.tobytes(), result.status[0]))
    return seen


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_rule_over_a_sequence(case, masked):
    rule, others = CASES[case]
    random = np.random.default_rng([len(case), masked])
    rows = random.normal(0, 1, (STEPS, WIDTH)).astype(np.float32)
    masks = (random.random((STEPS, WIDTH)) < 0.75) | (np.arange(WIDTH) == 0) if masked else None
    if masked:
        masks[0] = True
    assert follow(P(**rule, **others, seed=3), rows, masks) != follow(P(**others, seed=3), rows, masks)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"mirostat_tau": 3.0},
        {"mirostat_tau": 5.0, "mirostat_eta": 1, "temperature": 1.5},
        {"adaptive_target": 0.3, "min_p": 0.01},
        {"adaptive_target": 0.6, "adaptive_decay": 0.99},
    ],
    ids=str,
)
def test_running_rules_on_real_rows(settings, real_rows):
    follow(P(**settings, seed=5), real_rows[::5].astype(np.float32))


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{"mirostat_tau": 2.0}, {"adaptive_target": 0.3, "adaptive_decay": 0.99}], ids=str
)
def test_a_running_value_does_not_drift(settings):
    follow(P(**settings, seed=1), np.random.default_rng(1).normal(0, 2, (1500, 24)).astype(np.float32))


def top_a(s):
    return s.with_p_at_least(0.2 * s.best_p * s.best_p)


def by_spread(s):
    return s.with_score_at_least((s.mean_score + s.best_score) / 2 - 0.3 * s.std_score)


def by_perplexity(s):
    return s.first(s.minimum(s.exp(s.entropy) + 0.5, s.count - 1.5))


def widening(s):
    return s.with_mass(s.where(s.position < 4, 0.45, 1 - 1 / s.sqrt(s.position + 0.1)))


def cooling(s):
    return s.at_temperature(s.maximum(2 - s.log(s.position + 1), 0.25) * (1 + (s.entropy >= 1.5)))


def every_operator(s):
    signs = (s.best_p > 0.3) - (s.best_p <= 0.6) / 2 + (s.position == 2) + 2 * (s.position != 3)
    return s.at_temperature(0.5 + abs(-signs + 1))


@pytest.mark.parametrize("place", ["first", "between", "unnamed"])
@pytest.mark.parametrize("function", [top_a, by_spread, by_perplexity, widening, cooling, every_operator])
def test_a_stage_computes_what_its_function_does(function, place):
    name = function.__name__
    order = {"first": [name], "between": ["top_k", "temperature", name], "unnamed": []}[place]
    params = P(temperature=0.8, top_k=30, min_p=0.003, stages=[gs.stage(function)()], order=order, seed=2)
    rows = np.random.default_rng(7).normal(0, 2, (8, 200)).astype(np.float32)
    follow(params, rows, functions={name: function})


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize(
    "settings", [{"top_p": 0.9, "temperature": 1.2}, {"top_k": 9, "adaptive_target": 0.2}], ids=str
)
def test_logprobs_of_chosen_ids(settings, mode, real_rows):
    for logits in real_rows[3::20].astype(np.float32):
        ids = np.argsort(-logits)[[5, 0, 40_000, 1, 0, 200]].tolist()
        params = P(**settings, logprob_token_ids=ids, logprobs_mode=mode, seed=1)
        p = Chain(params if mode == "processed" else P(seed=1)).step(logits)
        with np.errstate(divide="ignore"):
            wanted = np.log(p[ids])
        (got,) = gs.sample(logits, params, backend="cpu").id_logprobs
        np.testing.assert_allclose(got, wanted, rtol=0, atol=float64.LOGPROB_TOLERANCE)
