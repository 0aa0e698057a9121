"""transformers' `generate`, with gpusample drawing the tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...backends.base import Device
from ...errors import NoTokenError, ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...result import Result, Status
from ...sampler import Sampler
from ...sequence import Sequence

__all__ = ["generate"]

# transformers' own sampling, which `params` replaces.
_REPLACED = (
    "temperature",
    "top_k",
    "top_p",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "min_length",
    "min_new_tokens",
    "guidance_scale",
)
# What each setting asks for, and the value that switches it off.
_REFUSED: dict[str, tuple[str, object]] = {
    "num_beams": ("beam search", 1),
    "constraints": ("constrained beam search", None),
    "force_words_ids": ("constrained beam search", None),
    "assistant_model": ("assisted decoding", None),
    "assistant_early_exit": ("assisted decoding", None),
    "prompt_lookup_num_tokens": ("assisted decoding", None),
    "use_mtp": ("assisted decoding", False),
    "penalty_alpha": ("contrastive search", 0),
    "dola_layers": ("DoLa decoding", None),
    "custom_generate": ("another decoding loop", None),
    "negative_prompt_ids": ("guidance", None),
    "watermarking_config": ("a watermark", None),
    "token_healing": ("token healing", False),
    "output_scores": ("transformers' processed scores", False),
}


def generate(
    model: Any,
    params: SamplingParams | Iterable[SamplingParams],
    *,
    backend: str | Device | None = None,
    plan: str = "auto",
    vocab_size: int | None = None,
    **kwargs: Any,
) -> Any:
    """Runs `model.generate(**kwargs)` and returns its result, with every token drawn by gpusample.

    `params`, one set for all prompts or one for each, replaces the model's own sampling settings.
    `vocab_size` leaves out a model's padding columns. What cannot be honoured raises `ParameterError`.
    """
    for name in ("do_sample", *_REPLACED):
        if kwargs.get(name) is not None:
            raise ParameterError(name, f"{name} belongs in params; SamplingParams.from_hf reads it")
    kwargs = _set_in(kwargs.pop("generation_config", None)) | kwargs
    settings = _set_in(model.generation_config) | kwargs
    _refuse_unsupported(settings)

    eos = settings.get("eos_token_id")
    ends = values.token_ids("eos_token_id", () if eos is None else torch.as_tensor(eos).reshape(-1))
    pad = settings.get("pad_token_id")
    choices = settings.get("num_return_sequences") or 1
    with ExitStack() as cleanup:
        rows = _Rows(
            params=_prepared(params, ends),
            choices=choices,
            attention_mask=kwargs.get(
                "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
            ),
            pad=next(iter(ends), None) if pad is None else int(pad),
            # The rule by which transformers infers a missing attention mask.
            pad_marks_padding=pad is not None
            and int(pad) not in ends
            and not model.config.is_encoder_decoder,
            open_sampler=lambda width: cleanup.enter_context(
                Sampler(width if vocab_size is None else vocab_size, backend=backend, plan=plan)
            ),
        )
        kwargs |= {name: None for name in _REPLACED if hasattr(model.generation_config, name)}
        kwargs["min_length"] = 0  # None breaks inputs_embeds
        # Either mode picks the one token left. Only sampling returns several sequences for a prompt.
        kwargs["do_sample"] = choices > 1
        kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), rows.draw])
        kwargs["stopping_criteria"] = StoppingCriteriaList(
            [*(kwargs.get("stopping_criteria") or ()), rows.ended]
        )
        return model.generate(**kwargs)


def _set_in(config: Any) -> dict[str, Any]:
    """The settings of a `GenerationConfig` that are not transformers' defaults."""
    if config is None:
        return {}
    blank = vars(type(config)())
    return {
        name: value
        for name, value in vars(config).items()
        if name in blank and value != blank[name] and not name.startswith(("_", "transformers_version"))
    }


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    for name, (what, off) in _REFUSED.items():
        value = settings.get(name)
        if value is not None and (off is None or value != off):
            raise ParameterError(
                name, f"{name} asks for {what}, which gpusample cannot honour; pass {name}={off}"
            )
    if settings.get("cache_implementation") == "paged":
        raise ParameterError(
            "cache_implementation",
            "cache_implementation='paged' samples in a loop of its own; choose another",
        )


def _prepared(params: Any, ends: tuple[int, ...]) -> SamplingParams | list[SamplingParams]:
    def with_ends(each: Any) -> SamplingParams:
        if not isinstance(each, SamplingParams):
            raise values.refusal("params", "a SamplingParams, or a list with one for each prompt", params)
        if each.logprobs is not None:
            raise ParameterError(
                "logprobs", "generate cannot return logprobs; use a Sampler, or output_logits"
            )
        if each.guidance_scale != 1:
            raise ParameterError("guidance_scale", "generate has no unconditional logits for guidance_scale")
        return each.replace(stop_token_ids=tuple(dict.fromkeys((*each.stop_token_ids, *ends))))

    return [with_ends(each) for each in params] if isinstance(params, Iterable) else with_ends(params)


@dataclass(eq=False, kw_only=True)
class _Rows:
    """The sequences of one call. `draw` is its last logits processor, and `ended` a stopping criterion."""

    params: SamplingParams | list[SamplingParams]
    choices: int
    attention_mask: Any
    pad: int | None
    pad_marks_padding: bool
    open_sampler: Callable[[int], Sampler]
    sequences: list[Sequence] = field(default_factory=list)
    sampler: Sampler = field(init=False)
    result: Result = field(init=False)

    @property
    def placeholder(self) -> int:
        """Stands for "no token". transformers replaces it with padding if the row has already ended."""
        return 1 if self.pad == 0 else 0

    def draw(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.sequences:
            self._open(input_ids, scores.shape[1])
        self.result = self.sampler.step(scores, self.sequences)
        tokens = self.result.tokens.long()
        tokens = tokens.masked_fill(tokens < 0, self.placeholder)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)

    def ended(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        tokens = self.result.tolist(strict=False)
        failed = [
            row for row, token in enumerate(tokens) if token < 0 and input_ids[row, -1] == self.placeholder
        ]
        if failed:
            raise NoTokenError(
                f"row {failed[0]} drew no token: every token was masked, banned or NaN", failed, tokens
            )
        return (self.result.status & int(Status.STOP)) != 0

    def _open(self, input_ids: torch.Tensor, width: int) -> None:
        prompts = self._prompts(input_ids[:: self.choices].cpu())
        all_params = self.params if isinstance(self.params, list) else [self.params] * len(prompts)
        if len(all_params) != len(prompts):
            raise ParameterError("params", f"params lists {len(all_params)} sets for {len(prompts)} prompts")
        self.sampler = self.open_sampler(width)
        self.sequences = [
            self.sampler.add(params.for_choice(choice), prompt)
            for params, prompt in zip(all_params, prompts, strict=True)
            for choice in range(self.choices)
        ]

    def _prompts(self, input_ids: torch.Tensor) -> list[list[int]]:
        """Without the padding, which penalties would count."""
        if self.attention_mask is not None and self.attention_mask.shape == input_ids.shape:
            real = self.attention_mask.cpu() != 0
        elif self.attention_mask is None and self.pad_marks_padding:
            real = input_ids != self.pad
        else:
            real = torch.ones_like(input_ids, dtype=torch.bool)
        return [row[kept].tolist() for row, kept in zip(input_ids, real, strict=True)]
