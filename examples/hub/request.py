"""An OpenAI chat request: checked, then opened as sequences. Every refusal names its parameter."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field

import gpusample as gs

from .grammar import Grammar, compile_schema
from .model import Model
from .scheduler import Choice, Delta
from .text import TextStream

# Answering as if these had not been sent would mislead the client.
UNSUPPORTED = (
    *("tools", "functions", "audio", "web_search_options", "grammar", "structured_outputs"),
    *("banned_strings", "banned_tokens"),  # these need a KV cache that goes back
)

# All clients share the interpreter and the turns, so whatever costs time by its size has a limit.
MAX_MESSAGES = 4096
MAX_BAD_WORDS = 1024
MAX_SETTING_BYTES = 1 << 15
MAX_BREAKER_BYTES = 256  # each of DRY's breakers is sought in the whole vocabulary
MAX_REPLY_LOGPROBS = 1 << 18

Count = Annotated[int, Field(strict=True, ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
AsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
AsParts = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True), AsParts]

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class JsonSchema(BaseModel):
    rules: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def rules(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise gs.ParameterError("response_format", "response_format needs its json_schema")
        return self.json_schema.rules


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel, extra="allow"):
    """The keys that are the hub's job. The others are for `SamplingParams.from_openai`."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    n: Annotated[Count, Field(le=8)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[list[StopString], Field(max_length=16), AsList] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@dataclass
class Chat:
    body: Body
    prompt_tokens: int
    choices: list[Choice]
    outbox: asyncio.Queue[Delta | Exception]


def open_chat(raw: bytes, model: Model, sampler: gs.Sampler) -> Chat:
    body = _parse(raw)
    settings = body.model_extra or {}
    schema = body.response_format.rules() if body.response_format else None
    for key, value in {**settings, "response_format": schema}.items():
        _check_setting(key, value)
    params = gs.SamplingParams.from_openai(settings, defaults=model.defaults, vocabulary=model.vocabulary)
    if params.logprob_token_ids:  # OpenAI's reply has no place for them
        raise gs.ParameterError(
            "logprob_token_ids", "this hub does not support logprob_token_ids; leave it out"
        )
    prompt = model.prompt([message.for_template() for message in body.messages])
    max_tokens = _max_tokens(body, params, len(prompt), model.context_length)
    matcher = None if schema is None else compile_schema(schema, model.pieces)

    chat = Chat(body, len(prompt), [], asyncio.Queue())
    for index in range(body.n or 1):
        # The last check, of ids against the vocabulary. If it fails it fails first, with nothing to close.
        sequence = sampler.add(params.for_choice(index), prompt)
        text, grammar = TextStream(body.stop or []), Grammar(matcher) if matcher else None
        chat.choices.append(Choice(index, sequence, prompt, max_tokens, text, grammar, chat.outbox))
    return chat


def _parse(raw: bytes) -> Body:
    try:
        return Body.model_validate_json(raw)
    except pydantic.ValidationError as refusal:
        error = refusal.errors()[0]
        path = [str(key) for key in error["loc"]] or ["body"]
        raise gs.ParameterError(path[0], f"{'.'.join(path)}: {error['msg']}") from None


def _check_setting(key: str, value: object) -> None:
    if key in UNSUPPORTED and value not in (None, []):
        raise gs.ParameterError(key, f"this hub does not support {key}; leave it out")
    plain = "".join(filter(str.isalnum, key)).lower()  # the reader takes `badWords` too
    if plain == "badwords" and isinstance(value, list) and len(value) > MAX_BAD_WORDS:
        raise gs.ParameterError(key, f"{key} may hold at most {MAX_BAD_WORDS} words")
    most = MAX_BREAKER_BYTES if plain == "drysequencebreakers" else MAX_SETTING_BYTES
    # Allowed ids are cheap, and may be most of the vocabulary.
    if key != "allowed_token_ids" and len(pydantic_core.to_json(value)) > most:
        raise gs.ParameterError(key, f"{key} may take at most {most} bytes of JSON")


def _max_tokens(body: Body, params: gs.SamplingParams, prompt_tokens: int, context_length: int) -> int:
    room = context_length - prompt_tokens
    if room < 1:
        message = f"messages take {prompt_tokens} tokens, but the model's context is {context_length}"
        raise gs.ParameterError("messages", message)
    holder = "the context"
    if params.logprobs is not None:
        fit = MAX_REPLY_LOGPROBS // ((body.n or 1) * (params.logprobs + 1))
        if fit < room:
            room, holder = fit, f"a reply of at most {MAX_REPLY_LOGPROBS} logprobs"
    key = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    wanted = body.max_completion_tokens or body.max_tokens or room
    if wanted > room:
        raise gs.ParameterError(key, f"{key} is {wanted}, but {holder} has room for {room}")
    return wanted
