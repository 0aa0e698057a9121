"""Takes over where transformers' `generate` has prepared its inputs, and picks a loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from ...errors import ParameterError
from ...params import SamplingParams
from ...vocabulary import Vocabulary
from ...vocabulary.texts import MAX_WORDS, checked_texts
from ..banned_strings import BannedStrings
from . import draft_loop, eager_loop, graph_loop, rewinding_loop
from .capture import NoGraphError
from .job import Job, Options
from .rows import logprob_fields
from .translation import Translation

_LOG = logging.getLogger("gpusample")
_LARGEST_SEED = 2**63 - 1


def banned_strings_in(arguments: dict[str, Any]) -> tuple[str, ...]:
    """One string will do, as for `stop_strings`."""
    given = arguments.get("banned_strings")
    strings = () if given is None else [given] if isinstance(given, str) else given
    return checked_texts("banned_strings", strings, MAX_WORDS)


@dataclass(eq=False)
class Decoder:
    """A `custom_generate`. Whisper calls it once for each segment, with the clips that are left."""

    options: Options
    arguments: dict[str, Any]  # of the call, most of which transformers keeps from a custom loop
    translate: Callable[[list[Any], Any, int], Translation]

    def call(self, generate: Callable[..., Any], inputs: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = kwargs | {"custom_generate": self}
        kwargs.pop("banned_strings", None)
        strings, tokenizer = self.arguments.get("stop_strings"), kwargs.get("tokenizer")
        if strings is not None and tokenizer is not None:  # transformers would look for it in vain
            criteria = [StopStringCriteria(tokenizer, strings), *(kwargs.get("stopping_criteria") or ())]
            kwargs |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        return generate(**kwargs) if inputs is None else generate(inputs, **kwargs)

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool | None = None,
        streamer: Any = None,
        inputs_tensor: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        given, processors, normalises = self.translate(
            logits_processor, generation_config, input_ids.shape[1]
        )
        params = self._for_each_row(given, len(input_ids), stopping_criteria)
        if logprob_fields(params) and not generation_config.return_dict_in_generate:
            name = "logprob_token_ids" if all(each.logprobs is None for each in params) else "logprobs"
            raise ParameterError(name, f"{name} are returned only with return_dict_in_generate=True")
        if synced_gpus is None:
            asked = self.arguments.get("synced_gpus")
            synced_gpus = model._extract_generation_mode_kwargs(None, {}, asked, None, None)["synced_gpus"]
        generation_config.do_sample = False  # this is a copy; what is left to transformers is greedy
        job = Job(
            model=model,
            input_ids=input_ids,
            config=generation_config,
            model_kwargs=model_kwargs,
            processors=LogitsProcessorList(processors),
            criteria=stopping_criteria,
            streamer=self.arguments.get("streamer"),
            synced_gpus=synced_gpus,
            options=self.options,
            params=params,
            normalises=normalises,
            guide=self._guide(model, generation_config, params),
            banned=self._banned,
        )
        return self._run(job, inputs_tensor)

    def _run(self, job: Job, inputs_tensor: Any) -> Any:
        drafter = draft_loop.drafting_setting(job, self.arguments)
        if self.options.graph is not False:
            try:
                if drafter:
                    raise NoGraphError(f"{drafter} makes each pass a different size")
                return graph_loop.run(job)
            except NoGraphError as reason:
                if self.options.graph:
                    raise ParameterError("graph", f"graph=True cannot be honoured: {reason}") from reason
                _LOG.log(reason.level, "generate runs without a CUDA graph: %s", str(reason))
        if drafter:
            return draft_loop.run(job, drafter, self.arguments, inputs_tensor)
        return rewinding_loop.run(job, job.banned) if job.banned else eager_loop.run(job)

    @cached_property
    def _banned(self) -> BannedStrings | None:
        strings, tokenizer = banned_strings_in(self.arguments), self.arguments.get("tokenizer")
        if strings and tokenizer is None:
            raise ParameterError("tokenizer", "banned_strings needs the model's tokenizer; pass tokenizer=")
        return BannedStrings(strings, Vocabulary.from_tokenizer(tokenizer)) if strings else None

    def _for_each_row(
        self, given: SamplingParams | list[SamplingParams], rows: int, criteria: Any
    ) -> list[SamplingParams]:
        choices = self.arguments.get("num_return_sequences") or 1
        prompts = -(-rows // choices)
        if isinstance(given, list) and len(given) != prompts:
            raise ParameterError("params", f"params lists {len(given)} sets for {prompts} prompts")
        ends = [
            token
            for each in criteria
            if type(each) is EosTokenCriteria
            for token in each.eos_token_id.reshape(-1).tolist()
        ]
        all_params = []
        for row in range(rows):
            params = (given[row // choices] if isinstance(given, list) else given).for_choice(row % choices)
            changes: dict[str, Any] = {
                "stop_token_ids": tuple(dict.fromkeys((*params.stop_token_ids, *ends)))
            }
            if params.seed is None and (
                params.temperature or params.dynatemp_range or params.xtc_probability
            ):
                changes["seed"] = int(torch.randint(_LARGEST_SEED, (), device="cpu"))  # so set_seed counts
            all_params.append(params.replace(**changes))
        return all_params

    def _guide(self, model: Any, config: Any, params: list[SamplingParams]) -> Any:
        if all(each.guidance_scale == 1 for each in params):
            return None
        if model.config.is_encoder_decoder:
            raise ParameterError("guidance_scale", "guidance_scale needs a model without an encoder")
        negative = map(self.arguments.get, ("negative_prompt_ids", "negative_prompt_attention_mask"))
        choices = config.num_return_sequences or 1
        ids, mask = (
            each if each is None or len(each) == 1 else each.repeat_interleave(choices, 0)
            for each in negative
        )
        if ids is not None:
            if len(ids) not in (1, len(params)):
                message = "negative_prompt_ids must have one row, or one for each prompt"
                raise ParameterError("negative_prompt_ids", message)
            ids, mask = (each if each is None else each.expand(len(params), -1) for each in (ids, mask))
        return UnbatchedClassifierFreeGuidanceLogitsProcessor(1, model, ids, mask, config.use_cache)
