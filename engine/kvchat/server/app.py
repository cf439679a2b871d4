"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from time import time
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from kvchat.core.backend import Backend
from kvchat.core.errors import KvchatError
from kvchat.protocol import extension
from kvchat.protocol.openai import Json
from kvchat.server.admission import Admission
from kvchat.server.bodies import Bodies
from kvchat.server.channel import EventChannel
from kvchat.server.completion import Completion
from kvchat.server.errors import RefusalError, json_response
from kvchat.server.guard import Guard, key_of
from kvchat.server.parameters import CompletionRequest, check_model, read_request
from kvchat.server.policy import Policy
from kvchat.worker import Worker


def create_app(backend: Backend, policy: Policy) -> FastAPI:
    app = _guarded_app(policy)
    admission, bodies = Admission(policy.queue), Bodies()
    reviver = ThreadPoolExecutor(1, "reviver")
    revival: Future[None] | None = None
    # Schemas and images take time and memory to read: off the loop, and one request at a time.
    reader = ThreadPoolExecutor(1, "reader")
    listing = {
        "id": backend.info.name,
        "object": "model",
        "created": int(time()),
        "owned_by": extension.NAME,
        "max_model_len": policy.settings.window or backend.info.window,
        "max_requests": policy.queue + 1,
    }

    async def admitted(http: Request) -> AsyncIterator[tuple[CompletionRequest, EventChannel]]:
        """Holds a channel until the response has ended, however it ends."""
        admission.check_room()
        with ExitStack() as holding:
            # A slow sender holds no channel, or a few of them could keep everyone else out.
            async with bodies.read(http) as body:
                channel = holding.enter_context(admission.channel())
                asked = await asyncio.get_running_loop().run_in_executor(
                    reader, read_request, body, key_of(http.headers, policy), policy, backend.info
                )
            channel.start(backend, asked.request)
            watching = asyncio.create_task(_watch_client(http, channel))
            try:
                yield asked, channel
            finally:
                watching.cancel()

    @app.post("/v1/chat/completions")
    async def complete(
        accepted: Annotated[tuple[CompletionRequest, EventChannel], Depends(admitted)],
    ) -> Response:
        asked, channel = accepted
        completion = Completion(asked, backend.info.name)
        if not asked.stream:
            return json_response(await completion.whole(channel))
        frames = completion.stream(await completion.next_events(channel), channel)
        return StreamingResponse(frames, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [listing]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name, policy, backend.info)
        return listing

    @app.get("/health")
    async def health() -> Response:
        nonlocal revival
        status = backend.health if isinstance(backend, Worker) else "ok"
        # Whoever watches this route sends no requests to a server that is down, so none would come
        # to start the next child.
        if isinstance(backend, Worker) and status == "down" and (not revival or revival.done()):
            revival = reviver.submit(backend.revive)
        figures = {"status": status, "requests": admission.requests}
        return json_response(figures, 200 if status == "ok" else 503)

    return app


def _guarded_app(policy: Policy) -> FastAPI:
    handlers: Any = dict.fromkeys((KvchatError, HTTPException, Exception), _refuse)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.add_middleware(Guard, policy)
    if policy.origins:  # Outermost, since a browser's preflight request carries no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=policy.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        message = f"There is no {http.method} {http.url.path}. The routes are {routes}."
        error = RefusalError(error.status_code, "unknown_route", message)
    return RefusalError.of(error).response()


async def _watch_client(http: Request, channel: EventChannel) -> None:
    """Notices a departure even while nothing is being sent: in the queue, or during a prefill."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    channel.abandon()
