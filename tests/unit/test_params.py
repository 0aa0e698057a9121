"""SamplingParams: what it refuses, how it normalises, and how it travels."""

import copy
import dataclasses
import itertools
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from gpusample import stage
from gpusample.errors import ParameterError
from gpusample.params import SamplingParams
from gpusample.rules.filters import FILTERS
from gpusample.rules.settings import check_vocabulary, stage_order

EVERY_FIELD = {
    "temperature": 0.7,
    "dynatemp_range": 0.2,
    "dynatemp_exponent": 2.0,
    "top_h": 0.4,
    "top_n_sigma": 1.5,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "typical_p": 0.95,
    "epsilon_cutoff": 3e-4,
    "eta_cutoff": 2e-3,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.2,
    "min_keep": 2,
    "order": ("min_p", "temperature"),
    "guidance_scale": 1.5,
    "round_bf16": True,
    "logit_bias": {3: -math.inf, 1: 0.1},
    "repetition_penalty": 1.1,
    "repetition_compounds": True,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.4,
    "penalty_window": 64,
    "penalize_prompt": "all",
    "dry_multiplier": 0.8,
    "dry_base": 2.0,
    "dry_allowed_length": 3,
    "dry_window": 0,
    "dry_breaker_ids": (13, 25),
    "allowed_token_ids": (1, 2, 3),
    "bad_words_ids": ((4,), (5, 6)),
    "no_repeat_ngram_size": 4,
    "stop_token_ids": (0, 2),
    "min_tokens": 5,
    "seed": 2**64 - 1,
    "logprobs": 0,
    "logprobs_mode": "processed",
    "xtc_protected_ids": (0, 2),
    "stages": (stage(lambda survivors: survivors.first(survivors.count / 2), name="half")(),),
    "sequence_bias": (((1, 2), -math.inf), ((3,), 0.5)),
    "dry_breaker_sequences": ((1, 2),),
    "begin_suppress_ids": (7,),
    "min_tokens_ids": (8,),
    "forced_ids": {0: 3},
    "thinking_budget": 0,
    "thinking_start_ids": (1,),
    "thinking_end_ids": (2,),
    "thinking_closing_ids": (3, 2),
    "loop_max_period": 8,
    "loop_min_period": 2,
    "loop_count": 4,
    "adaptive_target": None,  # it contradicts Mirostat
    "adaptive_decay": 0.5,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.2,
    "logprob_token_ids": (3, 1),
}
OUT_OF_RANGE = {
    "temperature": [-1e-9, None],
    "dynatemp_range": [-1],
    "dynatemp_exponent": [-1],
    "top_h": [-0.1, 1.5, True],
    "top_n_sigma": [-1],
    "top_k": [-2, 2.5, None, True],
    "top_p": [-0.1, 1.5, True, 10**5000],
    "min_p": [-0.1, 1.5],
    "typical_p": [-0.1, 1.5],
    "epsilon_cutoff": [-0.1, 1.5],
    "eta_cutoff": [-0.1, 1.5],
    "xtc_probability": [-0.1, 1.5],
    "xtc_threshold": [-0.1, 1.5],
    "min_keep": [-1],
    "order": ["top_k", ["top_k", "top_k"], ["mirostat"], [["top_k"]]],
    "guidance_scale": [10**400, 1j],
    "round_bf16": [1, None],
    "logit_bias": [{1: math.inf}, {1: math.nan}, {1: False}, {-1: 1}, {"1": 1}, {2**31: 1}, [(1, 1)]],
    "repetition_penalty": [0, -1],
    "penalty_window": [-1],
    "penalize_prompt": [True, "prompt"],
    "dry_multiplier": [-1],
    "dry_base": [0.99],
    "dry_allowed_length": [0],
    "dry_window": [-1],
    "dry_breaker_ids": [["\n"], b"\n", 13],
    "allowed_token_ids": [[], [True], np.array([True, False])],
    "bad_words_ids": [[[]], [1, 2], [[0] * 257]],
    "no_repeat_ngram_size": [-1, 257],
    "stop_token_ids": [[-1], [2**31], [1.5], {1: 2}, itertools.repeat(0)],
    "min_tokens": [-1],
    "seed": [2**64, -(2**63) - 1, 0.5, np.True_],
    "logprobs": [-1, 257, True],
}


def refused_name(call, *args, **kwargs):
    with pytest.raises(ParameterError) as caught:
        call(*args, **kwargs)
    assert caught.value.name in str(caught.value)
    return caught.value.name


def test_every_field_is_kept_as_given():
    params = SamplingParams(**EVERY_FIELD)
    assert {field.name: getattr(params, field.name) for field in dataclasses.fields(params)} == EVERY_FIELD
    assert SamplingParams(**dataclasses.asdict(params)) == params


@pytest.mark.parametrize("name", EVERY_FIELD)
def test_bad_values_are_refused_by_name(name):
    for value in [math.nan, math.inf, -math.inf, "1", object(), *OUT_OF_RANGE.get(name, [])]:
        assert refused_name(SamplingParams, **{name: value}) == name


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("temperature", 2, 2.0),
        ("temperature", np.float32(0.5), 0.5),
        ("temperature", 1e300, 1e300),
        ("presence_penalty", -0.0, 0.0),
        ("top_k", 40.0, 40),
        ("top_k", np.int64(-1), -1),
        ("top_k", 2**70, 2**70),
        ("min_keep", 0, 1),
        ("round_bf16", np.True_, True),
        ("logit_bias", {}, None),
        ("logit_bias", {np.int32(2): np.float16(1), 1: 2}, {1: 2.0, 2: 1.0}),
        ("stop_token_ids", np.array([2, 0]), (2, 0)),
        ("allowed_token_ids", range(2), (0, 1)),
        ("dry_breaker_ids", {7}, (7,)),
        ("bad_words_ids", [[1.0], np.array([2, 3])], ((1,), (2, 3))),
        ("order", ["xtc"], ("xtc",)),
        ("seed", -1, None),
        ("seed", -2, 2**64 - 2),
        ("seed", -(2**63), 2**63),
        ("seed", np.uint64(2**64 - 1), 2**64 - 1),
    ],
)
def test_values_are_stored_as_plain_python(name, given, stored):
    assert repr(getattr(SamplingParams(**{name: given}), name)) == repr(stored)


def test_nothing_can_change_after_construction():
    biases, stops = {1: 2.0}, [3]
    params = SamplingParams(logit_bias=biases, stop_token_ids=stops)
    biases[1] = 5.0
    stops.append(4)
    assert (params.logit_bias, params.stop_token_ids) == ({1: 2.0}, (3,))
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.top_k = 1
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0.0
    with pytest.raises(TypeError):
        SamplingParams(0.7)


def test_equal_settings_are_one_key_and_every_field_tells_them_apart():
    spellings = {
        SamplingParams(top_k=4, logit_bias={1: 1, 2: 2}),
        SamplingParams(top_k=4.0, logit_bias={2: 2.0, 1: 1.0}),
    }
    assert len(spellings) == 1
    markers = {"thinking_start_ids": [8], "thinking_end_ids": [3, 2]}  # two fields need them
    fields = EVERY_FIELD | {"adaptive_target": 0.5}
    assert len({SamplingParams(**markers | {name: value}) for name, value in fields.items()}) == len(fields)


def test_a_pickle_hashes_like_its_equal_in_another_process():
    params = SamplingParams(**EVERY_FIELD)
    assert copy.deepcopy(params) in {params}
    script = "import pickle, sys; p = pickle.load(sys.stdin.buffer); print(p in {p.replace()})"
    child = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(params), capture_output=True)
    assert child.stdout.strip() == b"True", child.stderr


def test_repr_shows_what_was_changed():
    assert repr(SamplingParams(top_k=4, logit_bias={1: 2})) == "SamplingParams(top_k=4, logit_bias={1: 2.0})"


def test_replace_checks_names_and_values():
    params = SamplingParams(top_k=4)
    assert params.replace(top_p=0.5) == SamplingParams(top_k=4, top_p=0.5)
    assert refused_name(params.replace, top_p=2) == "top_p"
    assert refused_name(params.replace, temp=2) == "temp"


def test_choice_seeds_never_change():
    seeds = [SamplingParams(seed=seed).for_choice(i).seed for seed, i in [(0, 1), (7, 1), (7, 2), (-2, 1)]]
    assert seeds == [13647008203262358853, 16776170323191522988, 17630653968903508291, 10892246694135878608]


def test_choices_of_neighbouring_seeds_are_unrelated():
    assert len({SamplingParams(seed=seed).for_choice(i).seed for seed in range(30) for i in range(30)}) == 900


def test_a_choice_changes_only_a_fixed_seed():
    params = SamplingParams(**EVERY_FIELD)
    assert params.for_choice(0) == params
    assert params.for_choice(3).replace(seed=params.seed) == params
    assert SamplingParams().for_choice(3).seed is None
    assert refused_name(params.for_choice, -1) == "index"


@pytest.mark.parametrize("fields", [{}, EVERY_FIELD])
def test_round_trip_through_strict_json(fields):
    params = SamplingParams(**fields)
    loaded = json.loads(json.dumps(params.to_dict(), allow_nan=False))
    assert loaded == params.to_dict()
    assert SamplingParams.from_dict(loaded) == params


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": "nan"}, "temperature"),
        ({"temp": 1}, "temp"),
        ({1: 1}, "1"),
        ({"logit_bias": {"-1": 5}}, "logit_bias"),
        ({"logit_bias": {"one": 5}}, "logit_bias"),
        ({"logit_bias": {"9" * 5000: 5}}, "logit_bias"),
        ({"logit_bias": {"1": "inf"}}, "logit_bias"),
        ([], "params"),
    ],
)
def test_from_dict_refuses_by_name(fields, name):
    assert refused_name(SamplingParams.from_dict, fields) == name


def test_stages_left_out_follow_in_default_order():
    assert stage_order(SamplingParams()) == tuple(FILTERS)
    assert stage_order(SamplingParams(order=["xtc", "top_k"])) == (
        *("xtc", "top_k", "temperature", "top_h", "top_n_sigma", "top_p"),
        *("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    )


@pytest.mark.parametrize("outside", [9, 15])
def test_only_biased_and_allowed_ids_must_lie_in_the_vocabulary(outside):
    params = SamplingParams(
        logit_bias={10: 1, 14: 1},
        allowed_token_ids=[14, 10],
        stop_token_ids=[outside],
        dry_breaker_ids=[outside],
        bad_words_ids=[[outside]],
    )
    check_vocabulary(params, 10, 5)
    for name, value in [("logit_bias", {12: 1, outside: 1}), ("allowed_token_ids", [12, outside, 11])]:
        assert refused_name(check_vocabulary, params.replace(**{name: value}), 10, 5) == name
