"""The versions and engine options that are refused at start."""

from collections.abc import Iterator
from typing import Any

from ...errors import ParameterError
from ...limits import MAX_DRAFT, MAX_HISTORY

TESTED_VERSION = "0.35.0"  # the worker overrides private methods, which any release may change


def check_version(version: str) -> None:
    if version.partition("+")[0] != TESTED_VERSION:
        message = f"gpusample's worker is tested with vLLM {TESTED_VERSION} only, and this is vLLM {version}"
        raise ParameterError("vllm", message)


def refusal(option: str, subject: str) -> ParameterError:
    return ParameterError(option, f"gpusample's worker cannot honour {subject}; drop that, or --worker-cls")


def check_options(config: Any) -> None:
    """Takes a `VllmConfig`."""
    for option, asked, detail in _options(config):
        if asked:
            raise refusal(option, f"{option} {detail}".strip())


def _options(config: Any) -> Iterator[tuple[str, object, str]]:
    model, drafts = config.model_config, config.speculative_config
    yield "runner", model.runner_type != "generate", model.runner_type
    yield "mm_encoder_only", config.is_mm_encoder_only, ""
    yield "model", model.is_diffusion, f"{model.model}, which decodes by diffusion"
    yield "max_model_len", model.max_model_len >= MAX_HISTORY, f"of {MAX_HISTORY} or more"
    yield "logprobs_mode", model.logprobs_mode not in ("raw_logprobs", "raw_logits"), model.logprobs_mode
    for option in ("use_fp64_gumbel", "enable_trace_replay", "return_sampling_mask"):
        yield option, getattr(model, option), ""
    yield "watermark_config", config.watermark_config is not None, ""
    yield "enable_batch_sharded_sampling", config.parallel_config.enable_batch_sharded_sampling, ""
    if drafts is not None:
        yield "num_speculative_tokens", drafts.num_speculative_tokens > MAX_DRAFT, f"above {MAX_DRAFT}"
        yield "enable_adaptive_verification", drafts.enable_adaptive_verification, ""
        for option, honoured in (("rejection_sample_method", "standard"), ("draft_sample_method", "greedy")):
            yield option, getattr(drafts, option) != honoured, getattr(drafts, option)
