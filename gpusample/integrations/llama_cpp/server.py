"""llama-cpp-python's OpenAI server, around our model. That server is made of globals: one to a process."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import llama_cpp
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from llama_cpp.server import app as stock
from llama_cpp.server.errors import RouteErrorHandler
from llama_cpp.server.settings import Settings
from llama_cpp.server.types import CreateChatCompletionRequest, CreateCompletionRequest
from sse_starlette import EventSourceResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from ...errors import ParameterError
from .bodies import BodyReader, in_json_words
from .served import ANSWERING, Answering, ServedLlama

__all__ = ["create_app"]

_BODIES: dict[Any, Any] = {
    stock.create_completion: CreateCompletionRequest,
    stock.create_chat_completion: CreateChatCompletionRequest,
}


def create_app(settings: Settings, backend: str, plan: str, banned_strings: Iterable[str] = ()) -> FastAPI:
    class Placed(ServedLlama):
        __init__ = partialmethod(
            ServedLlama.__init__, backend=backend, plan=plan, banned_strings=banned_strings
        )

    # The server has no argument for the class that it loads. A CONFIG_FILE would displace every setting.
    with mock.patch.object(llama_cpp, "Llama", Placed), mock.patch.dict(os.environ):
        os.environ.pop("CONFIG_FILE", None)
        app: FastAPI = stock.create_app(settings)
    llama: Any = stock._llama_proxy()  # type: ignore[misc]
    llama._drawer.warm_up()
    reader = BodyReader(llama)
    routes: list[Any] = stock.router.routes
    app.router.routes[:0] = [_Front(route, reader) for route in routes if route.endpoint in _BODIES]
    return app


class _Front(RouteErrorHandler):
    """Stands before one of the server's routes: reads the sampling keys, then calls that route."""

    def __init__(self, route: RouteErrorHandler, reader: BodyReader) -> None:
        self._behind, self._reader = route.endpoint, reader
        super().__init__(
            route.path,
            self._answer,
            methods=route.methods,
            dependencies=route.dependencies,  # the API key
            response_model=route.response_model,
            include_in_schema=False,
        )

    def error_message_wrapper(self, error: Exception, body: Any = None) -> tuple[int, Any]:
        if not isinstance(error, ParameterError):
            return super().error_message_wrapper(error, body)
        message = in_json_words(str(error))
        return 400, {"message": message, "type": "invalid_request_error", "param": error.name, "code": None}

    async def _answer(self, request: Request) -> Any:
        body = None
        try:
            given = await _json_of(request)
            params, banned, body = await run_in_threadpool(self._reader.read, given, _BODIES[self._behind])
            reply = await self._call_behind(request, partial(Answering, params, banned), body)
        except (ClientDisconnect, ConnectionAbortedError):
            return Response(status_code=400)  # which nobody reads
        except ValueError as error:
            status, description = self.error_message_wrapper(error, body)
            return JSONResponse({"error": description}, status)
        if isinstance(reply, EventSourceResponse):
            sender: Any = reply.data_sender_callable
            sender.keywords["llama_call"] = partial(self._chunks, body, sender.keywords["llama_call"])
        return reply

    async def _call_behind(self, request: Request, answering: Callable[..., Answering], body: Any) -> Any:
        """The server notices a client that leaves a stream, but would finish a whole reply for nobody."""
        leaving = asyncio.ensure_future(request.receive())
        ANSWERING.set(answering(lambda: leaving.done() and not leaving.cancelled()))
        try:
            return await self._behind(request, body)
        finally:
            leaving.cancel()

    def _chunks(self, body: Any, call: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """A stream that fails, say for too long a prompt, ends with the reason instead of breaking off."""
        try:
            yield from call(*args, **kwargs)
        except Exception as error:
            yield {"error": self.error_message_wrapper(error, body)[1]}


async def _json_of(request: Request) -> Any:
    try:
        given = await request.json()
        json.dumps(given, ensure_ascii=False).encode()  # half of a surrogate pair would fail in the tokenizer
        return given
    except (ValueError, RecursionError) as error:
        raise ParameterError("the body", f"the body is not valid JSON: {error}") from None
