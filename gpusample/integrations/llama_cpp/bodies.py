"""Splits a completion request's body into our parameters, and what llama-cpp-python's server should see."""

import re
from collections.abc import Mapping
from typing import Any

import pydantic
from llama_cpp.llama_grammar import LlamaGrammar
from llama_cpp.server.types import CreateChatCompletionRequest

from ...errors import ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...presets.request import mapping
from ...rules.settings import check_vocabulary
from ...vocabulary.texts import MAX_WORDS, checked_texts
from ..banned_strings import BannedStrings
from .formats import checked_formats, schema_grammar
from .grammar import Matcher
from .model import Llama

__all__ = ["BodyReader", "in_json_words"]

# The server's own sampling keys. It would refuse values that llama.cpp takes, or apply them a second time.
_WITHHELD = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "mirostat_mode",
    "mirostat_tau",
    "mirostat_eta",
    "logit_bias",
    "min_tokens",
    "seed",
    "logprobs",
    "top_logprobs",
}
_BANNED = ("banned_strings", "banned_tokens")  # the second is koboldcpp's other name for them
_LENGTHS = ("n_predict", "max_completion_tokens", "max_tokens")  # in llama.cpp's server the first one wins
_JSON_WORDS = {"True": "true", "False": "false", "None": "null", "-inf to ban": "false to ban"}


def in_json_words(message: str) -> str:
    """Quoted text is the client's own, and stays."""
    pattern = rf"""\B'.*?'\B|".*?"|(?<!\w)(?:{"|".join(_JSON_WORDS)})\b"""
    return re.sub(pattern, lambda found: _JSON_WORDS.get(found[0], found[0]), message)


class BodyReader:
    """Refuses all that it can now, since a stream's status is sent before its first token."""

    def __init__(self, llama: Llama) -> None:
        self._llama, self._tokens = llama, llama._tokens
        self._vocabulary = llama.vocabulary
        self._defaults = SamplingParams.from_llama_cpp(
            {"repeat_last_n": llama.last_n_tokens_size, "seed": llama._seed}
        ).replace(stop_token_ids=self._tokens.ends)

    def read(
        self, given: object, kind: type[pydantic.BaseModel]
    ) -> tuple[SamplingParams, BannedStrings | None, Any]:
        body = mapping("the body", given)
        strings = [
            each for key in _BANNED for each in checked_texts(key, body.pop(key, None) or (), MAX_WORDS)
        ]
        strings += self._llama.banned_strings
        banned = BannedStrings(strings, self._vocabulary) if strings else None
        params = self._params(body)
        rest = {key: value for key, value in body.items() if key not in _WITHHELD}
        for key in ("n", "n_cmpl", "best_of"):
            if rest.get(key, 1) != 1:
                raise ParameterError(key, f"{key} must be 1 here; send a request for each completion")
        rest |= _length(rest)
        if "json_schema" in rest:
            if rest.get("grammar"):
                raise ParameterError("json_schema", "json_schema and grammar are both set; leave one out")
            rest["grammar"] = schema_grammar(self._tokens, "json_schema", rest["json_schema"])._grammar
        if params.logprobs is not None and not self._llama._logits_all:
            key = "logprobs" if "logprobs" in body else "n_probs"
            raise ParameterError(key, f"{key} needs logits_all, which this server was started without")

        read_rest = self._chat if kind is CreateChatCompletionRequest else self._completion
        request = read_rest(rest, kind, params.logprobs)
        if request.grammar:
            Matcher(self._tokens, LlamaGrammar.from_string(request.grammar))
        # The server ends the text itself, and works out raw logprobs itself.
        logprobs = params.logprobs if params.logprobs_mode == "processed" else None
        return params.replace(stop_token_ids=(), logprobs=logprobs), banned, request

    def _params(self, body: dict[str, Any]) -> SamplingParams:
        biases = body.get("logit_bias")
        if body.get("logit_bias_type") == "tokens" and isinstance(biases, Mapping):
            body = body | {"logit_bias": list(biases.items())}  # in a pair, "7" is text
        params = SamplingParams.from_llama_cpp(body, defaults=self._defaults, vocabulary=self._vocabulary)
        check_vocabulary(params, 0, self._tokens.count)
        return params

    def _completion(self, rest: dict[str, Any], kind: type[pydantic.BaseModel], logprobs: int | None) -> Any:
        if rest.get("response_format", {"type": "text"}) != {"type": "text"}:
            raise ParameterError("response_format", "response_format is for chats; send json_schema here")
        request = _validated(kind, rest | {"logprobs": logprobs})
        if isinstance(request.prompt, list) and len(request.prompt) > 1:
            raise ParameterError("prompt", "prompt must be one text here; send a request for each")
        return request

    def _chat(self, rest: dict[str, Any], kind: type[pydantic.BaseModel], logprobs: int | None) -> Any:
        if isinstance(messages := rest.get("messages"), list):
            rest["messages"] = [_with_plain_content(mapping("messages", message)) for message in messages]
        response_format = rest.pop("response_format", None)
        request = _validated(kind, rest | {"logprobs": logprobs is not None, "top_logprobs": logprobs})
        formats = checked_formats(self._tokens, dict(request) | {"response_format": response_format})
        return request.model_copy(update=formats)


def _length(body: dict[str, Any]) -> dict[str, int | None]:
    """For 0 llama.cpp only reads the prompt, where llama-cpp-python would write without limit."""
    lengths = [(key, values.integer(key, body[key], -1)) for key in _LENGTHS if key in body]
    if not lengths:
        return {}
    key, count = lengths[0]
    if count == 0:
        message = f"{key} of 0 asks for no tokens, and this server writes at least one"
        raise ParameterError(key, f"{message}; send 1, or -1 for no limit")
    return {"max_tokens": None if count == -1 else count}


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """The server refuses the null content of a tool call, and most templates fail on a list of texts."""
    content = message.get("content", "")
    if isinstance(content, list):
        texts = [
            part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)
        ]
        content = "\n".join(texts) if len(texts) == len(content) else content
    return message | {"content": content}


def _validated(kind: type[pydantic.BaseModel], fields: dict[str, Any]) -> Any:
    """The server would answer a wrong type with status 500."""
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        faults = error.errors()
    key = str(faults[0]["loc"][0])
    # A message is tried as one of each role, and only what its own role finds is of use.
    other_roles = {each["loc"][:3] for each in faults if each["loc"][3:] == ("role",)}
    causes = (each["msg"] for each in faults if each["loc"][0] == key and each["loc"][:3] not in other_roles)
    cause = next(causes, "a role must be system, user, assistant, tool or function")
    raise ParameterError(key, f"{key} is not valid: {cause}")
