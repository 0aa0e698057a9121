"""The routes."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

import gpusample as gs

from . import replies
from .request import Chat, open_chat
from .scheduler import Scheduler

MAX_BODY_BYTES = 1 << 20
MAX_SEQUENCES = 32


def create_app(scheduler: Scheduler) -> FastAPI:
    model, sampler, started = scheduler.model, scheduler.sampler, int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        turns = asyncio.create_task(scheduler.run())
        yield
        turns.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)

    @app.exception_handler(gs.ParameterError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(ClientDisconnect)  # inside the body; nobody gets this reply
    async def refuse(_: Request, error: BaseException) -> Response:
        status, body = replies.failure(error)
        return JSONResponse(body, status)

    async def admitted(request: Request) -> AsyncIterator[Chat]:
        """Keeps a request in the batch until its response has ended, however that happens."""
        # Not `asyncio.to_thread`: a few requests would take all its threads, and the turns need one.
        chat = await run_in_threadpool(open_chat, await request.body(), model, sampler)
        if len(scheduler.choices) + len(chat.choices) > MAX_SEQUENCES:
            for choice in chat.choices:
                await run_in_threadpool(choice.close)
            raise HTTPException(429, f"the hub runs at most {MAX_SEQUENCES} sequences; try again shortly")
        scheduler.join(chat.choices)
        try:
            yield chat
        finally:
            scheduler.leave(chat.choices)

    @app.post("/v1/chat/completions")
    async def complete(request: Request, chat: Annotated[Chat, Depends(admitted)]) -> Response:
        if chat.body.stream:
            return StreamingResponse(replies.streamed(chat, model), media_type="text/event-stream")
        # A streaming response notices a dropped client by itself. Here the next message is the disconnect.
        dropped = asyncio.ensure_future(request.receive())
        reply = asyncio.create_task(replies.whole(chat, model))
        await asyncio.wait([reply, dropped], return_when=asyncio.FIRST_COMPLETED)
        dropped.cancel()
        if reply.cancel():
            return Response(status_code=499)  # nobody is listening
        error = reply.exception()
        return await refuse(request, error) if error else JSONResponse(reply.result())

    @app.get("/v1/models")
    async def models() -> replies.Json:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "hub"}
        return {"object": "list", "data": [entry]}

    @app.get("/memory")
    def memory() -> replies.Json:  # not async: it may wait for a step
        state = {
            "device": sampler.device.label,
            "sequences": len(scheduler.choices),
            "paused": scheduler.paused,
        }
        return {**dataclasses.asdict(sampler.memory()), **state}

    @app.post("/memory/yield")
    async def yield_memory() -> replies.Json:
        await scheduler.yield_memory()
        return await run_in_threadpool(memory)

    @app.post("/memory/resume")
    async def resume() -> replies.Json:
        scheduler.resume()
        return await run_in_threadpool(memory)

    return app
