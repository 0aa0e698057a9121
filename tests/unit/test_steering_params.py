"""The steering rules' parameters: what is refused, and that the rest survives being stored."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
from support import refused

import gpusample as gs
from gpusample import SamplingParams as P

NAN, INF = math.nan, math.inf
MARKERS = {"thinking_start_ids": [1], "thinking_end_ids": [2, 3]}
BAD_LISTS = [[-1], [1.5], ["1"], [True], [2**31], [[1]], 1, "12"]
BAD_VALUES = {
    "sequence_bias": [
        [([], 1)],
        [([1], NAN)],
        [([1], INF)],
        [([-1], 1)],
        [([1], "1")],
        [[1, 2, 3]],
        [(1, 1)],
        [1],
        1,
    ],
    "begin_suppress_ids": BAD_LISTS,
    "min_tokens_ids": BAD_LISTS,
    "forced_ids": [{-1: 1}, {1: -1}, {0.5: 1}, {"0": 1}, {0: None}, {True: 1}, {2**32: 1}, [1], [(0, 1)]],
    "thinking_budget": [-1, 1.5, "1", True, NAN],
    "thinking_start_ids": BAD_LISTS,
    "thinking_end_ids": BAD_LISTS,
    "thinking_closing_ids": BAD_LISTS,
    "loop_max_period": [-1, 257, 1.5, None],
    "loop_min_period": [0, 257, None],
    "loop_count": [1, 0, 129, 2.5],
    "dry_breaker_sequences": [[[]], [1, 2], [[-1]], ["ab"], "ab"],
    "xtc_protected_ids": BAD_LISTS,
    "adaptive_target": [-0.1, 1.1, NAN, "0.5", True],
    "adaptive_decay": [-0.1, 0.991, 1, NAN, None],
    "mirostat_tau": [-1, NAN, INF, "5"],
    "mirostat_eta": [-0.1, NAN, INF, None],
    "logprob_token_ids": BAD_LISTS,
    "stages": [[1], ["top_a"], [{}], "top_a"],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values(name):
    for value in BAD_VALUES[name]:
        with refused(name):
            P(**MARKERS | {name: value})
        with refused(name):
            P(**MARKERS).replace(**{name: value})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"adaptive_target": 0, "mirostat_tau": 0}, ["adaptive_target", "mirostat_tau"]),
        ({"loop_max_period": 2, "loop_min_period": 3}, ["loop_min_period", "loop_max_period"]),
        ({"thinking_budget": 0}, ["thinking_budget", "thinking_start_ids"]),
        ({"thinking_budget": 4, "thinking_start_ids": [1]}, ["thinking_budget", "thinking_end_ids"]),
        (MARKERS | {"thinking_closing_ids": [2, 3, 4]}, ["thinking_closing_ids", "thinking_end_ids"]),
        (MARKERS | {"thinking_closing_ids": [3]}, ["thinking_closing_ids", "thinking_end_ids"]),
        (MARKERS | {"thinking_closing_ids": []}, ["thinking_closing_ids", "thinking_end_ids"]),
        (MARKERS | {"thinking_closing_ids": [1, 2, 3]}, ["thinking_closing_ids", "thinking_start_ids"]),
        ({"thinking_start_ids": [1], "thinking_end_ids": [1]}, ["thinking_start_ids", "thinking_end_ids"]),
        ({"order": ["top_a"]}, ["order", "top_a"]),
    ],
)
def test_contradictions(settings, named):
    for make in (P, P().replace, lambda **settings: P.from_dict(settings)):
        with pytest.raises(gs.ParameterError) as caught:
            make(**settings)
        assert caught.value.name in named
        assert all(name in str(caught.value) for name in named)


def words(tokens):
    """Lists of up to 256 ids that hold so many in all, each with another last one."""
    return [[0] * (min(256, tokens - done) - 1) + [done] for done in range(0, tokens, 256)]


@pytest.mark.parametrize(
    ("name", "limit", "of_size"),
    [
        ("logprob_token_ids", 256, range),
        ("thinking_start_ids", 256, lambda size: [1] * size),
        ("thinking_end_ids", 256, lambda size: [2] * size),
        ("thinking_closing_ids", 256, lambda size: [2] * (size - 1) + [3]),
        ("sequence_bias", 256, lambda size: [([1] * size, 1)]),
        ("sequence_bias", 1024, lambda size: [([token, 1], 1) for token in range(size)]),
        ("sequence_bias", 262_144, lambda size: [(ids, 1) for ids in words(size)]),
        ("dry_breaker_sequences", 256, lambda size: [[1] * size]),
        ("dry_breaker_sequences", 262_144, words),
        ("forced_ids", 65_536, lambda size: dict.fromkeys(range(size), 1)),
    ],
)
def test_lists_are_taken_up_to_their_limit(name, limit, of_size):
    P(**MARKERS | {name: of_size(limit)})
    with pytest.raises(gs.ParameterError, match=f"{name}.*{limit}") as caught:
        P(**MARKERS | {name: of_size(limit + 1)})
    assert caught.value.name == name


def test_the_sequences_with_one_ending_are_limited_in_tokens():
    pairs = [([token, *[7] * 255], 1) for token in range(64)]
    P(sequence_bias=pairs)
    with pytest.raises(gs.ParameterError, match=r"sequence_bias.*16384"):
        P(sequence_bias=[*pairs, ([7], 1)])


@pytest.mark.parametrize(
    "settings",
    [
        {"logprob_token_ids": {9, 1}},
        {"thinking_end_ids": {9, 1}},
        {"sequence_bias": [({9, 1}, 1)]},
        {"dry_breaker_sequences": [{9, 1}]},
    ],
    ids=str,
)
def test_a_set_is_refused_where_the_order_counts(settings):
    with refused(*settings):
        P(**settings)


def test_an_array_is_no_argument_of_a_stage():
    with refused("stages"):
        gs.stage(lambda survivors, count: survivors.first(count), name="some")(np.array([1, 2]))


@pytest.mark.parametrize(
    "name", ["begin_suppress_ids", "xtc_protected_ids", "dry_breaker_sequences", "sequence_bias"]
)
def test_an_enormous_list_is_refused_unread(name):
    with refused(name):
        P(**{name: range(10**12)})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("forced_ids", {"forced_ids": {900: 8}}),
        ("sequence_bias", {"sequence_bias": [([1, 8], 1)]}),
        ("logprob_token_ids", {"logprob_token_ids": [8]}),
        ("thinking_end_ids", MARKERS | {"thinking_budget": 1, "thinking_end_ids": [8]}),
        ("thinking_closing_ids", MARKERS | {"thinking_budget": 1, "thinking_closing_ids": [8, 2, 3]}),
    ],
)
def test_an_id_that_the_vocabulary_cannot_give_is_refused(name, settings):
    with gs.Sampler(8, backend="cpu") as sampler, refused(name):
        sampler.add(P(**settings))


@gs.stage
def odd_constants(survivors):
    return survivors.with_mass(
        survivors.where(survivors.position > 4, NAN, survivors.minimum(INF, 0.1 + 0.7))
    )


STORED = [
    {"sequence_bias": [([1, 2], 0.1), ([3], -INF), ([1, 2], 0.1)]},
    {"sequence_bias": {(1, 2): 3}},
    {"begin_suppress_ids": np.array([0, 4])},
    {"forced_ids": {10: 0, 2: 5, 2**32 - 1: 1}},
    MARKERS | {"thinking_budget": 0},
    MARKERS | {"thinking_budget": 2, "thinking_closing_ids": [5, 2, 3]},
    {"loop_max_period": 256, "loop_min_period": 2, "loop_count": 2},
    {"dry_multiplier": 2, "dry_breaker_sequences": [[1, 2], [3]]},
    {"xtc_probability": 1, "xtc_protected_ids": [4]},
    {"adaptive_target": 0, "adaptive_decay": 0},
    {"mirostat_tau": 0, "mirostat_eta": 0},
    {"mirostat_tau": 1e300, "mirostat_eta": 1e300},
    {"logprob_token_ids": [5, 0, 5]},
    {"stages": [odd_constants()], "order": ["odd_constants"], "temperature": 2},
]


def through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


@pytest.mark.parametrize("settings", STORED, ids=lambda settings: list(settings)[-1])
def test_parameters_survive_being_stored(settings):
    params = P(**settings, seed=9)
    assert params != P(seed=9)
    for back in (
        P.from_dict(through_json(params.to_dict())),
        pickle.loads(pickle.dumps(params)),
        copy.deepcopy(params),
    ):
        assert (back, hash(back)) == (params, hash(params))
    rows = np.random.default_rng(0).normal(size=(12, 6))
    with gs.Sampler(6, backend="cpu") as sampler:
        sequence = sampler.add(params, [1])
        sampler.step(rows[0], [sequence])
        snapshot = through_json(sequence.snapshot())
        assert snapshot["version"] == (2 if {"adaptive_target", "mirostat_tau"} & set(settings) else 1)
        assert ("running" in snapshot) == (snapshot["version"] == 2)
        restored = sampler.restore(snapshot)
        assert restored.params == params
        for row in rows[1:]:
            first, second = sampler.step([row, row], [sequence, restored], return_probs=True).probs
            np.testing.assert_array_equal(first, second)
        assert restored.tokens == sequence.tokens


@pytest.mark.parametrize(
    "change",
    [
        {"outcome": "last"},
        {"name": "top_k"},
        {"program": []},
        {"program": [[]]},
        {"program": [["power", 0, 0]]},
        {"program": [["exp", 0]]},
        {"program": [["count"], ["add", 0]]},
        {"program": [["count"], ["exp", -1]]},
        {"program": [["constant", "1"]]},
        {"program": [["count"]] * 65},
        {"code": "1"},
    ],
)
def test_a_damaged_stored_stage_is_refused(change):
    (stored,) = P(stages=[odd_constants()]).to_dict()["stages"]
    with refused("stages"):
        P.from_dict({"stages": [stored | change]})
