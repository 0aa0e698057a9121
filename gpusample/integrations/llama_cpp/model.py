"""The subclass of llama-cpp-python's `Llama`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import llama_cpp
import numpy as np

from ...backends.base import Device
from ...engine.dispatch import get_device
from ...engine.runtime import PLANS
from ...errors import GpuSampleError, ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...result import Result
from ...rules.settings import check_vocabulary
from ...sampler import Sampler
from ...vocabulary import Vocabulary
from ...vocabulary.texts import MAX_WORDS, checked_texts
from ..banned_strings import BannedStrings
from .arguments import arguments_of, check_extra, check_logprobs, check_single_draw, params_of, read_extra
from .formats import checked_formats
from .generation import DeadEndError, Generation
from .grammar import Matcher
from .tokens import Tokens

__all__ = ["Llama"]

_NEUTRAL = SamplingParams()


@dataclass
class _Completion:
    """Goes to `generate` as the stopping criteria, without which a text that is cut short would be lost."""

    criteria: Any
    max_tokens: int | None
    cut_short: bool = False

    def __call__(self, input_ids: Any, logits: Any) -> bool:
        return self.cut_short or (self.criteria is not None and bool(self.criteria(input_ids, logits)))

    def with_reason(self, reply: Any) -> Any:
        if self.cut_short and reply["choices"][0]["finish_reason"]:
            reply["choices"][0]["finish_reason"] = "length"
        return reply


class Llama(llama_cpp.Llama):
    """Takes the calls and arguments of `llama_cpp.Llama`, and samples on `backend`.

    `extra` sets what those calls have no argument for, such as DRY and XTC, as parameters or as keys of
    llama.cpp's server. No text holds one of the `banned_strings`. Both can be changed between calls.
    """

    _loading_began = False
    _generation: Generation | None = None

    def __init__(
        self,
        model_path: str,
        *,
        extra: SamplingParams | Mapping[str, Any] = _NEUTRAL,
        banned_strings: Iterable[str] = (),
        backend: str | Device | None = None,
        plan: str = "auto",
        **kwargs: Any,
    ) -> None:
        self.extra = _NEUTRAL if isinstance(extra, Mapping) else extra  # keys wait for the vocabulary
        self.banned_strings = banned_strings
        self._backend, self._plan = get_device(backend).label, values.choice("plan", plan, PLANS)
        self._loading_began = True
        super().__init__(model_path, **kwargs)
        if not hasattr(self, "_requires_eval"):  # conda does not read our requirements
            raise GpuSampleError(
                f"llama-cpp-python {llama_cpp.__version__} is too old; install 0.3.38 or newer"
            )
        self.extra = extra

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self)

    @property
    def extra(self) -> SamplingParams:
        return self._extra

    @extra.setter
    def extra(self, extra: SamplingParams | Mapping[str, Any]) -> None:
        if isinstance(extra, Mapping):
            extra = read_extra(extra, self.vocabulary, self._tokens.ends)
        if not isinstance(extra, SamplingParams):
            raise values.refusal("extra", "a SamplingParams, or a mapping with llama.cpp's keys", extra)
        check_extra(extra)
        self._extra = extra

    @property
    def banned_strings(self) -> tuple[str, ...]:
        return self._banned_strings

    @banned_strings.setter
    def banned_strings(self, strings: Iterable[str]) -> None:
        self._banned_strings = checked_texts("banned_strings", strings, MAX_WORDS)

    def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        # Checked here too, because a stream does nothing until it is read.
        arguments = arguments_of(super().create_completion, args, kwargs)
        check_logprobs(arguments, self.extra)
        if arguments["stream"]:
            self._matcher(arguments)
        if arguments["logit_bias"] is not None:
            biases = SamplingParams.from_dict({"logit_bias": arguments["logit_bias"]})
            check_vocabulary(biases, 0, self.n_vocab())
            if arguments["logits_processor"] is not None:
                message = "llama-cpp-python drops logit_bias and logits_processor when given both"
                raise ParameterError("logit_bias", f"{message}; put the bias in extra")
        completion = _Completion(arguments["stopping_criteria"], arguments["max_tokens"])
        arguments["stopping_criteria"] = completion
        reply = super().create_completion(**arguments)
        if arguments["stream"]:
            return (completion.with_reason(chunk) for chunk in reply)
        return completion.with_reason(reply)

    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        arguments = arguments_of(super().create_chat_completion, args, kwargs)
        arguments |= checked_formats(self._tokens, arguments)
        if arguments["seed"] is not None:  # the chat formats for tool calls do not pass it on
            self.set_seed(arguments["seed"])
        return super().create_chat_completion(**arguments)

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Generator[int, Any, None]:
        arguments = arguments_of(super().generate, (tokens, *args), kwargs)
        prompt = [*(() if arguments["reset"] else self.input_ids[: self.n_tokens]), *tokens]
        if not prompt:
            raise ParameterError("prompt", "the prompt is empty, and this model has no token to begin with")
        completion, room = arguments["stopping_criteria"], self.n_ctx() - len(prompt)
        if isinstance(completion, _Completion):
            arguments["stopping_criteria"] = completion.criteria
            if completion.max_tokens is not None and completion.max_tokens > 0:
                room = min(room, completion.max_tokens)
        with self._drawer.add(self._params(arguments), prompt) as sequence:
            matchers, banned = partial(self._matcher, arguments), self._banned()
            generation = Generation(self._drawer, sequence, self._tokens, matchers, banned, room)
            self._generation = generation
            try:
                yield from self._settled_tokens(generation, prompt, arguments)
            finally:
                if self._generation is generation:  # an abandoned stream may be closed much later
                    self._generation = None
        if isinstance(completion, _Completion):
            completion.cut_short = generation.cut_short

    def sample(self, *args: Any, **kwargs: Any) -> int:
        """Draws the token after the context's `idx`-th, by default its last."""
        arguments = arguments_of(super().sample, args, kwargs)
        index = self.n_tokens - 1 if arguments["idx"] is None else arguments["idx"]
        context = self.input_ids[: index + 1]
        logits = self._logits_after(index)
        for processor in arguments["logits_processor"] or ():  # in a C callback, exceptions would be lost
            logits = processor(context, logits.copy())

        if self._generation is not None and arguments["idx"] is not None:
            return self._token_of(self._generation.draw(logits, context))
        # A caller's own loop. With the context as its tokens, each position has noise of its own.
        params = self._params(arguments)
        check_single_draw(arguments, params, self.banned_strings)
        with self._drawer.add(params, tokens=context) as sequence:
            mask = self._tokens.mask_for_min_tokens(None, params, len(context))
            return self._token_of(self._drawer.step(logits, [sequence], mask=mask))

    def close(self) -> None:
        if "_drawer" in vars(self):
            self._drawer.close()
        if self._loading_began:  # __del__ calls this also after __init__ has refused an argument
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        settings = {"extra": self.extra, "banned_strings": self.banned_strings}
        return state | settings | {"backend": self._backend, "plan": self._plan}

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

    def _settled_tokens(
        self, generation: Generation, prompt: list[int], arguments: dict[str, Any]
    ) -> Generator[int, Any, None]:
        stream, sent = super().generate(**arguments), None
        while not generation.cut_short:
            try:
                token, sent = stream.send(sent), None
            except (StopIteration, DeadEndError):
                break
            if not generation.keep(token):  # the reuse of a prefix takes the KV cache back
                arguments.update(tokens=prompt + generation.drawn, reset=True)
                stream = super().generate(**arguments)
            for token, result in generation.release():
                self._on_release(token, result)
                if (sent := (yield token)) is not None and self.banned_strings:
                    raise ParameterError(
                        "banned_strings", "with banned_strings, generate takes no tokens by send"
                    )
        for token, result in generation.release(ended=True):
            self._on_release(token, result)
            yield token

    # The server's subclass replaces the rest.

    def _token_of(self, result: Result) -> int:
        return result.tolist()[0]

    def _on_release(self, token: int, result: Result) -> None:
        pass

    def _banned(self) -> BannedStrings | None:
        return BannedStrings(self.banned_strings, self.vocabulary) if self.banned_strings else None

    def _params(self, arguments: Mapping[str, Any]) -> SamplingParams:
        seed = None if self._seed == llama_cpp.LLAMA_DEFAULT_SEED else self._seed
        return params_of(arguments, self.extra, self.last_n_tokens_size, seed)
