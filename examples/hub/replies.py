"""Deltas and errors in OpenAI's formats."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException

import gpusample as gs

from .model import Model
from .request import Chat
from .scheduler import Delta

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON cannot spell


async def _deltas(chat: Chat) -> AsyncIterator[Delta]:
    """Ends when every choice has finished, and raises when one has failed."""
    unfinished = len(chat.choices)
    while unfinished:
        news = await chat.outbox.get()
        if isinstance(news, Exception):
            raise news
        unfinished -= news.finish_reason is not None
        yield news


async def whole(chat: Chat, model: Model) -> Json:
    received = [delta async for delta in _deltas(chat)]
    choices = []
    for choice in chat.choices:
        own = [delta for delta in received if delta.choice == choice.index]
        message = {"role": "assistant", "content": "".join(delta.text for delta in own)}
        choices.append({"message": message, **_choice(chat, own, model)})
    return {**_header("chat.completion", model), "choices": choices, "usage": _usage(chat, len(received))}


async def streamed(chat: Chat, model: Model) -> AsyncIterator[str]:
    header, tokens = _header("chat.completion.chunk", model), 0
    for choice in chat.choices:
        opening = {
            "index": choice.index,
            "delta": {"role": "assistant", "content": ""},
            "finish_reason": None,
        }
        yield _event({**header, "choices": [opening]})
    try:
        async for delta in _deltas(chat):
            tokens += 1
            part = {"delta": {"content": delta.text}, **_choice(chat, [delta], model)}
            yield _event({**header, "choices": [part]})
    except Exception as error:  # the status line has been sent, so the error travels as an event
        yield _event(failure(error)[1])
        return
    if chat.body.stream_options and chat.body.stream_options.include_usage:
        yield _event({**header, "choices": [], "usage": _usage(chat, tokens)})
    yield "data: [DONE]\n\n"


def failure(error: BaseException) -> tuple[int, Json]:
    """The status code and the body."""
    status = 400 if isinstance(error, gs.ParameterError | gs.NoTokenError) else 500
    if isinstance(error, HTTPException):
        status = error.status_code
    kind = "invalid_request_error" if status < 500 else "server_error"
    name = error.name if isinstance(error, gs.ParameterError) else None
    return status, {"error": {"message": str(error), "type": kind, "param": name, "code": None}}


def _choice(chat: Chat, own: list[Delta], model: Model) -> Json:
    def describe(token: int, logprob: float) -> Json:
        piece = model.spell(token)
        return {
            "token": piece.decode(errors="replace"),
            "bytes": [*piece],
            "logprob": max(logprob, LEAST_LOGPROB),
        }

    content = [
        {**describe(*delta.logprobs[0]), "top_logprobs": [describe(*pair) for pair in delta.logprobs[1:]]}
        for delta in own
        if delta.logprobs
    ]
    logprobs = None if chat.choices[0].sequence.params.logprobs is None else {"content": content}
    return {"index": own[-1].choice, "logprobs": logprobs, "finish_reason": own[-1].finish_reason}


def _header(kind: str, model: Model) -> Json:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
    }


def _usage(chat: Chat, tokens: int) -> Json:
    prompt = chat.prompt_tokens
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
