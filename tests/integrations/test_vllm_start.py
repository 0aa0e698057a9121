"""What the worker refuses as vLLM starts."""

import pytest
import vllm
from vllm import LLM, EngineArgs
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
from vllm_engine import arguments

import gpusample as gs
from gpusample.integrations import vllm as integration

NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.parametrize(
    ("section", "option", "value"),
    [
        ("model_config", "logprobs_mode", "processed_logprobs"),
        ("model_config", "logprobs_mode", "processed_logits"),
        ("model_config", "max_model_len", 10_000_000),
        ("model_config", "use_fp64_gumbel", True),
        ("model_config", "enable_trace_replay", True),
        ("model_config", "return_sampling_mask", True),
        ("parallel_config", "enable_batch_sharded_sampling", True),
        ("speculative_config", "num_speculative_tokens", 65),
        ("speculative_config", "enable_adaptive_verification", True),
        ("speculative_config", "rejection_sample_method", "block"),
        ("speculative_config", "draft_sample_method", "probabilistic"),
        (None, "watermark_config", object()),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(section, option, value, monkeypatch):
    config = EngineArgs(**arguments(speculative_config=dict(NGRAMS))).create_engine_config()
    monkeypatch.setattr(getattr(config, section) if section else config, option, value)  # it must exist
    with pytest.raises(gs.ParameterError, match=option) as caught:
        integration.Worker(vllm_config=config, local_rank=0, rank=0, distributed_init_method="")
    assert caught.value.name == option


class Halve(LogitsProcessor):
    def apply(self, logits, ctx):
        return logits / 2


def test_another_logits_processor_is_refused():
    with pytest.raises(gs.ParameterError, match="logits_processors Halve"):
        LLM(**arguments(logits_processors=[Halve]))


def test_a_model_with_its_own_sampler_is_refused(monkeypatch):
    monkeypatch.setattr(DefaultModelState, "custom_sampler", lambda self, sampler: (object(), None))
    with pytest.raises(gs.ParameterError, match="a sampler of its own"):
        LLM(**arguments())


def test_another_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(gs.ParameterError, match=r"this is vLLM 0\.36\.0"):
        LLM(**arguments())
