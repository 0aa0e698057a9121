"""The subclass of llama-cpp-python's `Llama`."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import llama_cpp
import numpy as np

from ...backends.base import Device
from ...engine.dispatch import get_device
from ...engine.runtime import PLANS
from ...errors import GpuSampleError, ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...presets.llama_cpp import ORDER
from ...result import Result
from ...rules.declared import FIELD_CHECKS
from ...rules.settings import check_vocabulary
from ...sampler import Sampler
from ...sequence import Sequence
from .formats import checked_formats
from .grammar import Matcher
from .tokens import Tokens

__all__ = ["Llama", "refuse_unhonoured"]

_NEUTRAL = SamplingParams()
# Our fields, and the arguments of `Llama.generate` that set them.
_ARGUMENTS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
}
# The fields that `extra` cannot set, and what to do instead.
_NOT_EXTRA = {
    **dict.fromkeys((*_ARGUMENTS, "seed"), "each call has an argument for it"),
    "penalty_window": "pass last_n_tokens_size to Llama",
    "stop_token_ids": "pass stop= to each call",
    "logprobs": "pass logprobs= to each call",
    "guidance_scale": "there are no unconditional logits here",
}
# What each argument asks for, and the value that switches it off.
_REFUSED = {
    "mirostat_mode": ("mirostat", 0),
    "tfs_z": ("tail-free sampling", 1),
    "penalize_nl": ("penalties that spare newlines", True),
}


def refuse_unhonoured(arguments: Mapping[str, Any]) -> None:
    for name, (what, off) in _REFUSED.items():
        if arguments.get(name, off) != off:
            raise ParameterError(name, f"{name} asks for {what}, which gpusample cannot honour; leave it out")


@cache
def _signature(method: Any) -> tuple[inspect.Signature, dict[str, Any]]:
    """Without `self`; and the defaults."""
    _, *parameters = inspect.signature(method).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return inspect.Signature(parameters), defaults


def _arguments_of(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with llama-cpp-python's defaults. Refuses what cannot be honoured."""
    signature, defaults = _signature(method.__func__)
    if args or not kwargs.keys() <= defaults.keys():  # not so for `sample`, which runs for each token
        kwargs = signature.bind(*args, **kwargs).arguments
    refuse_unhonoured(kwargs)
    return defaults | kwargs


@dataclass
class _Generation:
    sequence: Sequence
    prompt_length: int
    matcher: Matcher | None = None


class Llama(llama_cpp.Llama):
    """Takes the calls and arguments of `llama_cpp.Llama`, and samples on `backend`.

    `extra` sets what those calls have no argument for, such as DRY and XTC. It can be changed between calls.
    """

    _loading_began = False
    _generation: _Generation | None = None

    def __init__(
        self,
        model_path: str,
        *,
        extra: SamplingParams = _NEUTRAL,
        backend: str | Device | None = None,
        plan: str = "auto",
        **kwargs: Any,
    ) -> None:
        self.extra = extra
        self._backend, self._plan = get_device(backend).label, values.choice("plan", plan, PLANS)
        self._loading_began = True
        super().__init__(model_path, **kwargs)
        if not hasattr(self, "_requires_eval"):  # conda does not read our requirements
            raise GpuSampleError(
                f"llama-cpp-python {llama_cpp.__version__} is too old; install 0.3.38 or newer"
            )

    @property
    def extra(self) -> SamplingParams:
        return self._extra

    @extra.setter
    def extra(self, extra: SamplingParams) -> None:
        if not isinstance(extra, SamplingParams):
            raise values.refusal("extra", "a SamplingParams", extra)
        for name, remedy in _NOT_EXTRA.items():
            if getattr(extra, name) != getattr(_NEUTRAL, name):
                raise ParameterError(name, f"extra cannot set {name}; {remedy}")
        self._extra = extra

    def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        # Checked here too, because a stream does nothing until it is read.
        arguments = _arguments_of(super().create_completion, args, kwargs)
        if arguments["stream"]:
            self._matcher(arguments)
        if arguments["logit_bias"] is not None:
            biases = SamplingParams.from_dict({"logit_bias": arguments["logit_bias"]})
            check_vocabulary(biases, 0, self.n_vocab())
            if arguments["logits_processor"] is not None:
                message = "llama-cpp-python drops logit_bias and logits_processor when given both"
                raise ParameterError("logit_bias", f"{message}; put the bias in extra")
        return super().create_completion(*args, **kwargs)

    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _arguments_of(super().create_chat_completion, args, kwargs)
        arguments |= checked_formats(self._tokens, arguments)
        if arguments["seed"] is not None:  # the chat formats for tool calls do not pass it on
            self.set_seed(arguments["seed"])
        return super().create_chat_completion(**arguments)

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Generator[int, Any, None]:
        arguments = _arguments_of(super().generate, (tokens, *args), kwargs)
        prompt = [*(() if arguments["reset"] else self.input_ids[: self.n_tokens]), *tokens]
        if not prompt:
            raise ParameterError("prompt", "the prompt is empty, and this model has no token to begin with")
        with self._drawer.add(self._params(arguments), prompt) as sequence:
            self._generation = generation = _Generation(sequence, len(prompt), self._matcher(arguments))
            try:
                yield from super().generate(tokens, *args, **kwargs)
            finally:
                if self._generation is generation:  # an abandoned stream may be closed much later
                    self._generation = None

    def sample(self, *args: Any, **kwargs: Any) -> int:
        """Draws the token after the context's `idx`-th, by default its last."""
        arguments = _arguments_of(super().sample, args, kwargs)
        index = self.n_tokens - 1 if arguments["idx"] is None else arguments["idx"]
        context = self.input_ids[: index + 1]
        logits = self._logits_after(index)
        for processor in arguments["logits_processor"] or ():  # in a C callback, exceptions would be lost
            logits = processor(context, logits.copy())

        generation = self._generation
        if generation is not None and arguments["idx"] is not None:
            return self._draw(logits, context, generation)
        if arguments["grammar"] is not None:
            raise ParameterError("grammar", "sample keeps no place in a grammar; pass grammar to generate")
        # A caller's own loop. With the context as its tokens, each position has noise of its own.
        with self._drawer.add(self._params(arguments), tokens=context) as sequence:
            return self._draw(logits, context, _Generation(sequence, 0))

    def close(self) -> None:
        if "_drawer" in vars(self):
            self._drawer.close()
        if self._loading_began:  # __del__ calls this also after __init__ has refused an argument
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"extra": self.extra, "backend": self._backend, "plan": self._plan}

    @cached_property
    def _drawer(self) -> Sampler:
        return Sampler(self.n_vocab(), backend=self._backend, plan=self._plan)

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self)

    def _init_sampler(self, *args: Any, **kwargs: Any) -> None:
        """llama.cpp's own chain would go unused, and would parse the grammar once more."""

    def _matcher(self, arguments: Mapping[str, Any]) -> Matcher | None:
        return None if arguments["grammar"] is None else Matcher(self._tokens, arguments["grammar"])

    def _logits_after(self, index: int) -> Any:
        # llama.cpp aborts the process when it is asked for a row that it does not hold.
        first = 0 if self._logits_all else self.n_tokens - 1
        if self._requires_eval or not 0 <= first <= index < self.n_tokens:
            raise ParameterError(
                "idx",
                f"there are no logits for idx={index}; call eval first, "
                "and for any but the last token pass logits_all=True to Llama",
            )
        if self._logits_all:
            return self.scores[index]
        pointer = llama_cpp.llama_get_logits_ith(self.ctx, -1)
        return np.ctypeslib.as_array(pointer, (self._tokens.count,))

    def _draw(self, logits: Any, context: Any, generation: _Generation) -> int:
        sequence, matcher = generation.sequence, generation.matcher
        mask = matcher.mask(logits, sequence.params, context) if matcher else None
        if len(context) - generation.prompt_length < sequence.params.min_tokens:
            # A mask rather than stop tokens, because `generate` may go on past the end of a text.
            unended = np.ones(self._tokens.count, bool) if mask is None else mask.copy()
            unended[self._tokens.ends] = False
            mask = unended if unended.any() else mask  # a grammar may allow nothing but the end
        token = self._token_of(self._drawer.step(logits, [sequence], mask=mask))
        if matcher:
            matcher.accept(token)
        return token

    def _token_of(self, result: Result) -> int:
        return result.tolist()[0]

    def _params(self, arguments: Mapping[str, Any]) -> SamplingParams:
        """The arguments, with the meaning that llama-cpp-python gives them."""
        arguments = {**arguments, "top_k": max(values.integer("top_k", arguments["top_k"]), 0)}
        # Both greedy and the raw distribution skip the filters.
        if values.real("temp", arguments["temp"]) <= 0:
            raw = arguments["temp"] < 0
            arguments |= {"temp": 1 if raw else 0, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}
        fields = {field: FIELD_CHECKS[field](name, arguments[name]) for field, name in _ARGUMENTS.items()}
        if fields["temperature"] == 0:
            fields |= {"dynatemp_range": 0, "xtc_probability": 0}
        return self.extra.replace(
            **fields,
            order=self.extra.order or ORDER,
            penalty_window=max(self.last_n_tokens_size, 0),
            penalize_prompt="all" if self.extra.penalize_prompt == "all" else "none",
            seed=None if self._seed == llama_cpp.LLAMA_DEFAULT_SEED else self._seed,
        )
