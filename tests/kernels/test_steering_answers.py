"""Rows under the steering rules whose answers can be worked out on paper."""

import math

import numpy as np
import pytest

import gpusample as gs
from gpusample import SamplingParams as P

FALLING = -np.arange(8, dtype=np.float32)  # greedy draws 0
HALVES = np.log([1 / 2, 1 / 4, 1 / 8, 1 / 8])
START, END = 6, 7


@pytest.fixture
def sampler():
    with gs.Sampler(8, backend="cpu") as sampler:
        yield sampler


def greedy(sampler, count, prompt=(), tokens=(), mask=None, **settings):
    sequence = sampler.add(P(temperature=0, **settings), prompt, tokens=tokens)
    return [sampler.step(FALLING, [sequence], mask=mask).tolist()[0] for _ in range(count)]


def offsets(sampler, prompt, tokens=(), **settings):
    """What the rules add to each of eight equal logits, of which they must leave the last alone."""
    (p,) = sampler.probs(np.zeros(8), [sampler.add(P(**settings), prompt, tokens=tokens)])
    with np.errstate(divide="ignore"):
        return pytest.approx(np.log(p / p[-1]).tolist(), abs=1e-5)


def test_matching_biases_add_up(sampler):
    pairs = [([3], 0.5), ([2, 3], 1), ([1, 2, 3], 2), ([0, 1, 2, 3], 4), ([1, 4], 8), ([2, 5], -math.inf)]
    settings = {"sequence_bias": pairs, "logit_bias": {3: 0.25}}
    assert offsets(sampler, [1], [2], **settings) == [0, 0, 0, 3.75, 0, -math.inf, 0, 0]
    assert offsets(sampler, [], **settings) == [0, 0, 0, 0.75, 0, 0, 0, 0]


def test_a_sequence_bias_comes_before_the_penalties(sampler):
    assert offsets(sampler, [0, 1], sequence_bias=[([1, 0], 3)], repetition_penalty=2) == [1.5] + [0] * 7


def test_only_position_zero_is_suppressed(sampler):
    assert greedy(sampler, 2, prompt=[4, 4], begin_suppress_ids=[0, 1]) == [2, 0]
    assert greedy(sampler, 1, tokens=[4], begin_suppress_ids=[0, 1]) == [0]
    params = P(temperature=0, begin_suppress_ids=[0])
    assert gs.sample([FALLING] * 2, params, position=[0, 1], backend="cpu").tolist() == [1, 0]


@pytest.mark.parametrize(
    "ban",
    [
        {"bad_words_ids": [[5]]},
        {"allowed_token_ids": [0]},
        {"logit_bias": {5: -math.inf}},
        {"begin_suppress_ids": [5]},
        {"begin_suppress_ids": range(8)},
        {"no_repeat_ngram_size": 1},
        {"stop_token_ids": [5], "min_tokens": 3},
        {"top_k": 1},
        {"mirostat_tau": 0},
        {"adaptive_target": 0.1},
    ],
    ids=str,
)
def test_forcing_beats_bans_and_filters(sampler, ban):
    params = P(forced_ids={0: 5}, logprobs=0, logprobs_mode="processed", **ban)
    result = sampler.step(FALLING, [sampler.add(params, [5])], return_probs=True)
    assert (result.tolist(), result.probs.tolist(), result.logprobs[0]) == ([5], [np.eye(8)[5].tolist()], 0)
    assert not result.status[0] & gs.Status.EMPTY


def test_the_mask_beats_forcing(sampler):
    assert greedy(sampler, 3, prompt=[1], forced_ids={1: 5, 2: 4}, mask=np.arange(8) != 5) == [0, 0, 4]


@pytest.mark.parametrize(
    ("prompt", "settings", "wanted"),
    [
        ([START], {"thinking_budget": 2}, [0, 0, END, 0, 0]),
        ([START], {"thinking_budget": 0}, [END, 0, 0, 0, 0]),
        ([1], {"thinking_budget": 0}, [0, 0, 0, 0, 0]),
        ([START, 1, 1, 1], {"thinking_budget": 2}, [END, 0, 0, 0, 0]),
        ([START, 1, END], {"thinking_budget": 2}, [0, 0, 0, 0, 0]),
        ([START, 1, END, START, 1], {"thinking_budget": 2}, [0, END, 0, 0, 0]),
        ([START, 1, START], {"thinking_budget": 2}, [0, 0, END, 0, 0]),
        ([START], {"thinking_budget": 1, "thinking_closing_ids": [3, 3, 4, END]}, [0, 3, 3, 4, END]),
        ([START, 3, 4], {"thinking_budget": 2, "thinking_closing_ids": [3, 4, 5, END]}, [5, END, 0, 0, 0]),
        ([START, 3], {"thinking_budget": 3, "thinking_closing_ids": [3, 4, END]}, [0, 0, 3, 4, END]),
        ([START], {"thinking_budget": 0, "thinking_end_ids": [START + 1, 2]}, [END, 2, 0, 0, 0]),
        ([3, START], {"thinking_budget": 0, "thinking_start_ids": [2, START]}, [0, 0, 0, 0, 0]),
        (
            [2, 3],
            {"thinking_budget": 0, "thinking_start_ids": [2, 3], "thinking_end_ids": [3, 4]},
            [3, 4, 0, 0, 0],
        ),
    ],
)
def test_thinking_budgets(sampler, prompt, settings, wanted):
    markers = {"thinking_start_ids": [START], "thinking_end_ids": [END]}
    assert greedy(sampler, 5, prompt, **markers | settings) == wanted


def test_a_closing_that_mentions_the_end_is_forced_whole_or_refused(sampler):
    settings = {
        "thinking_start_ids": [START],
        "thinking_end_ids": [END],
        "thinking_closing_ids": [3, END, 4, END],
    }
    try:
        outcome = greedy(sampler, 4, [START], thinking_budget=0, **settings)
    except gs.ParameterError as error:
        outcome = error.name
    assert outcome in ([3, END, 4, END], "thinking_closing_ids")


def test_a_closing_that_overlaps_the_start_ends_or_is_refused(sampler):
    markers = {"thinking_start_ids": [START, START], "thinking_end_ids": [START, END]}
    try:
        ends = END in greedy(sampler, 20, [START, START], thinking_budget=0, **markers)
    except gs.ParameterError as error:
        ends = error.name in markers
    assert ends


@pytest.mark.parametrize(
    ("tokens", "settings", "flagged"),
    [
        ([1, 1, 1, 1, 2], {"loop_max_period": 1}, [2, 3]),
        ([1, 2, 1, 2, 1, 2, 1], {"loop_max_period": 2}, [5, 6]),
        ([1, 2, 1, 2, 1, 2, 1], {"loop_max_period": 1}, []),
        ([1, 1, 1, 1, 1], {"loop_max_period": 4, "loop_min_period": 2, "loop_count": 2}, [3, 4]),
        ([1, 1, 1, 1, 1], {"loop_max_period": 1, "min_tokens": 4}, [3, 4]),
        ([1, 1, 1, 1], {}, []),
        ([2, *[3] * 255] * 2, {"loop_max_period": 256, "loop_min_period": 200, "loop_count": 2}, [511]),
    ],
)
def test_loops_are_flagged_among_the_accepted_tokens(sampler, tokens, settings, flagged):
    sequence = sampler.add(P(temperature=0, **settings), prompt=[1, 1, 1])
    flags = [sampler.step(np.eye(8)[token], [sequence]).status[0] for token in tokens]
    assert sequence.tokens == tokens
    assert flags == [gs.Status.LOOP * (place in flagged) for place in range(len(tokens))]


@pytest.mark.parametrize(
    ("breakers", "penalty"),
    [
        ([], 8),
        ([[1, 2]], 2),
        ([[2, 3]], 1),
        ([[3, 4]], 0),
        ([[2, 1]], 8),
        ([[4, 5]], 8),
        ([[0, 1], [1, 2]], 2),
        ([[2]], 2),
    ],
)
def test_a_dry_match_starts_after_the_last_whole_breaker(sampler, breakers, penalty):
    dry = {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1, "dry_breaker_sequences": breakers}
    assert offsets(sampler, [1, 2, 3, 4, 5, 0, 1, 2, 3, 4], **dry) == [0, 0, 0, 0, 0, -penalty, 0, 0]


@pytest.mark.parametrize(
    ("protected", "kept"), [([], [2, 3]), ([0], [0, 1, 2, 3]), ([3, 1], [0, 1, 2, 3]), ([2], [2, 3])]
)
def test_xtc_yields_only_for_a_token_that_it_would_drop(protected, kept):
    params = P(xtc_probability=1, xtc_threshold=0.15, xtc_protected_ids=protected)
    assert np.flatnonzero(gs.probs(np.log([0.4, 0.3, 0.2, 0.1]), params, backend="cpu")).tolist() == kept


@pytest.mark.parametrize(("tau", "kept"), [(0, 1), (0.49, 1), (0.99, 1), (1.01, 2), (1.49, 2), (1.51, 4)])
def test_mirostat_starts_at_twice_tau_in_bits(tau, kept):
    assert np.count_nonzero(gs.probs(HALVES, P(mirostat_tau=tau), backend="cpu")) == kept


def test_mirostat_measures_surprise_among_the_kept():
    """The one kept token has no surprise, so mu goes from 1.8 by 0.9 * 0.25 to 2.025."""
    with gs.Sampler(4, backend="cpu") as sampler:
        sequence = sampler.add(P(mirostat_tau=0.9, mirostat_eta=0.25))
        assert sampler.step(HALVES, [sequence]).tolist() == [0]
        assert sequence.snapshot()["running"][0][0] == pytest.approx(2.025)
        assert sampler.probs(HALVES, [sequence])[0] == pytest.approx([2 / 3, 1 / 3, 0, 0])


def test_adaptive_p_favours_the_target_and_notes_the_p_from_before():
    p = np.array([0.7, 0.2, 0.1])
    weights = np.exp([-10 * 4 / 3, -10 / 9 / (4 / 3), 0])  # x is 2, 1/3 and 0
    with gs.Sampler(3, backend="cpu") as sampler:
        sequence = sampler.add(P(adaptive_target=0.1, adaptive_decay=0.5, seed=1))
        result = sampler.step(np.log(p), [sequence], return_probs=True)
        assert result.probs[0] == pytest.approx(weights / weights.sum(), abs=1e-6)
        assert sequence.snapshot()["running"] == [pytest.approx([p[result.tokens[0]] + 0.1, 2])]


def test_chosen_logprobs_keep_their_order_and_are_padded():
    rows = [
        P(logprob_token_ids=[3, 0, 3]),
        P(logprob_token_ids=[2, 1], top_k=2, logprobs_mode="processed"),
        P(),
    ]
    got = gs.sample([HALVES] * 3, rows, backend="cpu").id_logprobs
    np.testing.assert_allclose(np.exp(got), [[1 / 8, 1 / 2, 1 / 8], [0, 1 / 3, 0], [0, 0, 0]], atol=1e-5)
    assert gs.sample(HALVES, P(logprobs=1), backend="cpu").id_logprobs is None


def test_ids_are_not_columns():
    markers = {"thinking_budget": 1, "thinking_start_ids": [103], "thinking_end_ids": [102]}
    params = P(
        temperature=0, begin_suppress_ids=[100], sequence_bias=[([101, 103], 9)], forced_ids={4: 101},
        logprob_token_ids=[101], **markers,
    )  # fmt: skip
    with gs.Sampler(4, vocab_start=100, backend="cpu") as sampler:
        sequence = sampler.add(params)
        results = [sampler.step(HALVES, [sequence]) for _ in range(5)]
        assert sequence.tokens == [101, 103, 100, 102, 101]
        assert results[0].id_logprobs[0, 0] == pytest.approx(math.log(1 / 4), abs=1e-4)
