"""One run of a decoding loop, as transformers has prepared it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import Cache, EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from ...backends.base import Device
from ...engine.runtime import PLANS
from ...errors import ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...sampler import Sampler
from ..banned_strings import BannedStrings

# The loops that call the model themselves rest on how transformers does that from this version on.
OLDEST_FOR_OWN_LOOPS = "5.17"
HAS_OWN_LOOPS = Version(transformers.__version__) >= Version(OLDEST_FOR_OWN_LOOPS)


def is_plain(cache: Any) -> bool:
    """Whether it holds keys and values alone, and grows with them."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    return all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers)


def checked_graph(graph: Any) -> bool | None:
    return None if graph is None else values.switch("graph", graph)


@dataclass(frozen=True)
class Options:
    backend: str | Device | None
    plan: str
    vocab_size: int | None
    graph: bool | None

    @classmethod
    def checked(cls, backend: str | Device | None, plan: Any, vocab_size: Any, graph: Any) -> Options:
        size = None if vocab_size is None else values.integer("vocab_size", vocab_size, 1)
        return cls(backend, values.choice("plan", plan, PLANS), size, checked_graph(graph))

    def sampler(self, width: int) -> Sampler:
        return Sampler(self.vocab_size or width, backend=self.backend, plan=self.plan)


@dataclass(eq=False, kw_only=True)
class Job:
    model: Any
    input_ids: torch.Tensor
    config: Any
    model_kwargs: dict[str, Any]
    processors: Any  # that run ahead of the draw
    criteria: Any
    streamer: Any
    synced_gpus: bool
    options: Options
    params: list[SamplingParams]  # for each row
    normalises: bool
    guide: Any  # transformers' guidance processor, for its unconditional pass
    banned: BannedStrings | None

    def returns(self, what: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{what}"))

    @property
    def most_tokens(self) -> int:
        lengths = [each.max_length for each in self.criteria if type(each) is MaxLengthCriteria]
        return max(1, int(min(lengths)) - self.input_ids.shape[1])

    @property
    def cache_name(self) -> str | None:
        """It differs between versions of transformers."""
        return next((name for name, value in self.model_kwargs.items() if isinstance(value, Cache)), None)

    def other_criteria(self) -> Any:
        """Without length and end tokens, which the host can check with no wait for the device."""
        known = EosTokenCriteria, MaxLengthCriteria
        return StoppingCriteriaList(each for each in self.criteria if type(each) not in known)

    def extended(self, outputs: Any, tokens: int) -> dict[str, Any]:
        """The model's arguments, with masks and positions for more tokens."""
        arguments, model = dict(self.model_kwargs), self.model
        if tokens:
            model._update_model_kwargs_for_generation(
                outputs, arguments, model.config.is_encoder_decoder, tokens
            )
        return arguments

    def check_rewinding(self, setting: str, needs: dict[str, bool]) -> None:
        """Refuses a setting that takes tokens back, unless the call allows that and meets its `needs`."""
        cache = self.model_kwargs.get(self.cache_name or "")
        needs = {
            f"transformers {OLDEST_FOR_OWN_LOOPS} or newer": HAS_OWN_LOOPS,
            **needs,
            "the default cache, and no recurrent state": HAS_OWN_LOOPS
            and cache is not None
            and is_plain(cache),
            "a guidance_scale of 1": self.guide is None and self.config.guidance_scale in (None, 1),
            "no output_attentions or output_hidden_states": not any(
                map(self.returns, ("attentions", "hidden_states"))
            ),
            "one process": not self.synced_gpus,
        }
        if need := next((need for need, met in needs.items() if not met), None):
            raise ParameterError(setting, f"with gpusample, {setting} needs {need}")

    def prompts(self) -> list[Any]:
        """Without the padding, which penalties would count."""
        name = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        ids, mask = self.input_ids.cpu().numpy(), self.model_kwargs.get(name)
        if mask is None or mask.shape != ids.shape:
            return list(ids)
        return [row[real] for row, real in zip(ids, (mask != 0).cpu().numpy(), strict=True)]
