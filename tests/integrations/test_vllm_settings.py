"""What the worker reads without importing vLLM."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

import gpusample as gs
from gpusample.integrations.vllm.settings import read_request, read_xargs
from gpusample.integrations.vllm.slots import Slots
from gpusample.integrations.vllm.support import check_version


def read(**xargs):
    return read_xargs(SimpleNamespace(extra_args=xargs))


@pytest.mark.parametrize("version", ["0.34.2", "0.35.1", "0.35.0rc1", "0.350.0", "dev"])
def test_only_the_tested_version_is_taken(version):
    check_version("0.35.0+cu130")
    with pytest.raises(gs.ParameterError, match=f"this is vLLM {version}"):
        check_version(version)


def test_keys_for_other_parts_of_vllm_are_left_to_them():
    others = {"session_id": "a", "kv_transfer_params": {}, "ec_transfer_params": {}, "prefix_lm_len": 3}
    assert read(**others, top_h=0.4) == {"top_h": 0.4}


def test_a_switch_arrives_as_a_number():
    params = gs.SamplingParams(**read(round_bf16=1, repetition_compounds=0))
    assert params == gs.SamplingParams(round_bf16=True)
    with pytest.raises(gs.ParameterError, match="round_bf16"):
        gs.SamplingParams(**read(round_bf16="no"))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("temperature", "vLLM's own field"),
        ("stop_token_ids", "vLLM's own field"),
        ("dry_multipler", "did you mean dry_multiplier"),
        ("typical", "did you mean typical_p"),
        ("dry_sequence_breakers", "vllm_xargs"),
        ("mirostat_mode", "vllm_xargs"),
        ("loop_max_period", "vLLM's own field, repetition_detection"),
        ("thinking_budget", "vLLM's own field, thinking_token_budget"),
        ("logprob_token_ids", "vLLM's own field"),
    ],
)
def test_a_sampling_key_is_never_dropped(key, message):
    with pytest.raises(gs.ParameterError, match=message) as caught:
        read(**{key: 1})
    assert caught.value.name == key


def test_what_would_stall_the_engine_is_refused_by_its_length():
    with pytest.raises(gs.ParameterError, match="vllm_xargs has 257 keys"):
        read(**{str(key): 1 for key in range(257)})
    with pytest.raises(gs.ParameterError, match="dry_breaker_ids has 65537 items"):
        read(dry_breaker_ids=[1] * 65537)
    with pytest.raises(gs.ParameterError, match="stages has 65537 characters"):
        read(stages=" " * 65537)


def params_of(structured_outputs=None, **xargs):
    unset = ["logit_bias", "logprobs", "allowed_token_ids", "bad_words_token_ids"]
    fields = gs.SamplingParams().to_dict() | dict.fromkeys(unset)
    return read_request(SimpleNamespace(**fields, extra_args=xargs, structured_outputs=structured_outputs))


def test_a_nested_setting_arrives_as_json_text():
    nested = {
        "sequence_bias": [([4, 5], -math.inf), ([6], 2)],
        "forced_ids": {3: 7},
        "dry_breaker_sequences": [[8, 9]],
        "stages": [gs.stage(lambda survivors: survivors.first(3), name="three")()],
    }
    spelled = gs.SamplingParams(**nested).to_dict()
    params = params_of(**{key: json.dumps(spelled[key]) for key in nested})
    assert params == params_of(**nested) == params_of().replace(**nested)
    for text in ("[[8,", "[" * 60_000):
        with pytest.raises(gs.ParameterError, match="dry_breaker_sequences is text, but not valid JSON"):
            params_of(dry_breaker_sequences=text)


@pytest.mark.parametrize("fate", ["resumes", "comes back with other tokens", "is aborted"])
def test_a_preempted_requests_running_value(fate):
    batch = SimpleNamespace(idx_mapping_np=np.array([1]), has_prefill=False)
    with gs.Sampler(8, backend="cpu") as sampler:
        slots = Slots(sampler, 2)
        slots.open(1, gs.SamplingParams(mirostat_tau=1, seed=1))
        (sequence,) = slots.rows(batch)
        states = []
        for _ in range(5):
            sampler.step(np.arange(8.0), [sequence])
            states.append(sequence.snapshot())
        slots.set_aside(1, "request")
        slots.close(1)
        if fate == "resumes":  # without its last two tokens
            assert slots.resume(1, "request", states[2]["tokens"])
            assert slots.rows(batch)[0].snapshot() == states[2]
            return
        if fate == "is aborted":
            slots.forget("request")
        else:
            assert not slots.resume(1, "request", [0, 0])
        with pytest.raises(gs.ParameterError, match="closed"):
            sequence.snapshot()


def test_forcing_is_refused_under_a_grammar():
    assert params_of(object(), top_h=0.4).top_h == 0.4
    with pytest.raises(gs.ParameterError, match="forced_ids could break the grammar"):
        params_of(object(), forced_ids={0: 5})
