"""What the worker reads without importing vLLM."""

from types import SimpleNamespace

import pytest

import gpusample as gs
from gpusample.integrations.vllm.settings import read_xargs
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
        ("mirostat_tau", "vllm_xargs"),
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
