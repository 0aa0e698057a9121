"""What keeps a job from running in a CUDA graph, as far as that is known without trying."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import transformers
from transformers import DynamicCache

from ...engine import dispatch
from ...errors import BackendUnavailableError
from ...inputs.array_libraries import library_of
from .job import HAS_OWN_LOOPS, OLDEST_FOR_OWN_LOOPS, Job, is_plain

_KNOWN_ARGUMENTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}


def of_the_device(job: Job) -> Iterator[str]:
    model = job.model
    if model.device.type != "cuda":
        yield f"the model is on {model.device}"
    if len({each.device for each in model.parameters()}) > 1:
        yield "the model is spread over several devices"
    try:
        label = dispatch.device_for(job.options.backend, library_of(next(model.parameters()))).label
    except BackendUnavailableError as error:
        yield str(error)
    else:
        if label != str(model.device):
            yield f"the model is on {model.device}, and the sampler on {label}"


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def of_the_call(job: Job) -> Iterator[str]:
    if not HAS_OWN_LOOPS:
        yield f"that needs transformers {OLDEST_FOR_OWN_LOOPS} or newer, not {transformers.__version__}"
    if job.model.config.is_encoder_decoder:
        yield "the model has an encoder"
    for processor in job.processors:
        yield f"{getattr(processor, '__name__', type(processor).__name__)} runs in Python at each step"
    if job.guide:
        yield "guidance needs a second pass"
    if job.banned:
        yield "banned_strings needs each token on the host before the next pass"
    if job.synced_gpus:
        yield "other processes take part in each pass"
    if job.most_tokens == 1:
        yield "one token needs only the prompt's pass"
    for name, value in job.model_kwargs.items():
        if name not in _KNOWN_ARGUMENTS and name != job.cache_name and not _is_empty(value):
            yield f"the call has {name}"
    cache = job.model_kwargs.get(job.cache_name or "")
    if type(cache) is not DynamicCache or cache.offloading or not job.model_kwargs.get("use_cache"):
        yield "the call does not use the default cache"
    if getattr(job.model_kwargs.get("position_ids"), "ndim", 0) != 2:
        yield "the model does not take one position for each token"


def of_the_model(job: Job) -> Iterator[str]:
    model = job.model
    if not model._can_compile_fullgraph or type(model)._sample is not transformers.GenerationMixin._sample:
        yield f"transformers does not run {type(model).__name__} over a static cache"
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        yield f"{attention} is not sdpa or eager attention"
    if not is_plain(DynamicCache(config=model.config.get_text_config(decoder=True))):
        yield "the model's cache holds more than keys and values"
    if model.training and model.is_gradient_checkpointing:
        yield "gradient checkpointing turns the cache off"
    for name, module in model.named_modules():
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not getattr(hook, "__module__", "").startswith("transformers."):
                yield f"{name or 'the model'} has a hook, which a replay would not call"
