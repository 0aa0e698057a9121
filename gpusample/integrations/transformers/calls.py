"""`generate`: a call whose sampling settings are `SamplingParams`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...backends.base import Device
from ...errors import ParameterError
from ...inputs import values
from ...params import SamplingParams
from .decoder import Decoder
from .job import Job, Options
from .methods import other_method, refusal, set_in
from .patching import unpatched_generate
from .translation import SETTING_OF, Translation

# transformers' own sampling, which `params` replaces.
_REPLACED = (*SETTING_OF.values(), "suppress_tokens", "guidance_scale")


def generate(
    model: Any,
    params: SamplingParams | Iterable[SamplingParams],
    inputs: Any = None,
    *,
    backend: str | Device | None = None,
    plan: str = "auto",
    vocab_size: int | None = None,
    graph: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Runs `model.generate(inputs, **kwargs)` and returns its result, with every token drawn by gpusample.

    `params`, one set for all prompts or one for each, replaces the model's own sampling settings.
    `vocab_size` leaves out a model's padding columns. What cannot be honoured raises `ParameterError`.
    """
    return _call(Decoder, model, params, inputs, Options.checked(backend, plan, vocab_size, graph), kwargs)


class _Unstarted(Decoder):
    def _run(self, job: Job, inputs_tensor: Any) -> Job:
        return job


def prepared_job(model: Any, params: SamplingParams, **kwargs: Any) -> Job:
    """What `generate` would run: each row's parameters, and the processors that are left to transformers."""
    job: Job = _call(_Unstarted, model, params, None, Options("cpu", "auto", None, False), kwargs)
    return job


def _call(
    kind: type[Decoder],
    model: Any,
    params: SamplingParams | Iterable[SamplingParams],
    inputs: Any,
    options: Options,
    kwargs: dict[str, Any],
) -> Any:
    given = list(params) if isinstance(params, Iterable) else params
    all_params = given if isinstance(given, list) else [given]
    if not all(isinstance(each, SamplingParams) for each in all_params):
        raise values.refusal("params", "a SamplingParams, or a list with one for each prompt", params)
    for name in ("do_sample", *_REPLACED):
        if kwargs.get(name) is not None:
            raise ParameterError(name, f"{name} belongs in params; SamplingParams.from_hf reads it")
    kwargs = set_in(kwargs.pop("generation_config", None)) | kwargs
    settings = set_in(model.generation_config) | kwargs
    if refused := other_method(settings):
        raise refused
    if settings.get("watermarking_config") is not None:
        raise refusal("watermarking_config", "a watermark", None)
    if kwargs.get("negative_prompt_ids") is not None and all(each.guidance_scale == 1 for each in all_params):
        raise ParameterError("negative_prompt_ids", "negative_prompt_ids needs a guidance_scale in params")

    kwargs |= {name: None for name in _REPLACED if hasattr(model.generation_config, name)}
    kwargs["min_length"] = 0  # None breaks inputs_embeds
    # Only sampling returns several sequences for a prompt.
    kwargs["do_sample"] = (settings.get("num_return_sequences") or 1) > 1
    decoder = kind(options, settings, lambda processors, *_: Translation(given, processors))
    return decoder.call(unpatched_generate(model), inputs, kwargs)
