"""The routes, and the life of a request that asks for an answer."""

import asyncio
import reprlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..llm import LLM
from ..protocol import ApiError
from ..protocol.requests import Body, ChatRequest, CompletionRequest
from ..protocol.responses import Writer
from ..protocol.sse import event
from ..text.spelling import Spelling
from .admission import Admission
from .engine_loop import EngineLoop
from .errors import handle
from .guard import guard
from .job import Job

MAX_ANSWERS = 256  # in one request: its prompts times n
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    "4XX": {"description": "Refused. The reason is in `error.message`."},
}


class Reply(Response):
    """Tokenize, queue, send what comes, and clean up.

    All of it happens while the response is being sent. That keeps it inside one `with` block, which
    frees the request's blocks whether it ends well, fails, or loses its client.
    """

    def __init__(self, loop: EngineLoop, admission: Admission, writer: Writer) -> None:
        super().__init__()
        self.loop, self.admission, self.writer = loop, admission, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self.writer.body
        with self.loop.open_job(count_answers(body), body.stream) as job:
            watcher = asyncio.create_task(watch_for_disconnect(receive, job))
            try:
                requests = await asyncio.to_thread(self.admission.requests, self.writer.id, body)
                self.writer.requests = requests
                self.loop.submit(job, requests)
                if body.stream:
                    await self._stream(job, send)
                else:
                    await (await self._whole(job))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, job: Job) -> Response:
        deltas = [delta async for batch in job.read() for delta in batch]
        headers = {"x-request-id": self.writer.id}
        # With logprobs this can be megabytes, and other streams should not wait for it.
        content = await asyncio.to_thread(self.writer.whole, deltas)
        return JSONResponse(content, headers=headers)

    async def _stream(self, job: Job, send: Send) -> None:
        headers = [*STREAM_HEADERS, (b"x-request-id", self.writer.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for deltas in job.read():
                chunks = "".join(map(self.writer.chunk, deltas)).encode()
                await send({"type": "http.response.body", "body": chunks, "more_body": True})
            ending = self.writer.ending()
        except ApiError as error:  # the status 200 has gone out, so the error travels as an event
            ending = event(error.body())
        await send({"type": "http.response.body", "body": ending.encode()})


def count_answers(body: Body) -> int:
    count = body.n * (1 if isinstance(body, ChatRequest) else len(body.prompts))
    if count > MAX_ANSWERS:
        raise ApiError(400, f"prompts times n is {count}, and the limit is {MAX_ANSWERS}", "n")
    return count


async def watch_for_disconnect(receive: Receive, job: Job) -> None:
    """A request that is queued, or not streamed, sends nothing that could fail. So listen."""
    while (await receive())["type"] != "http.disconnect":
        pass
    job.wake(ApiError(499, "the client has gone"))


def build_app(llm: LLM, loop: EngineLoop, **settings: Any) -> FastAPI:
    """The routes over an engine loop that somebody else runs."""
    # FastAPI's pages of documentation fetch their scripts from the internet, so they are off.
    app = FastAPI(title="stepllm", docs_url=None, redoc_url=None, **settings)
    app.add_middleware(guard)
    for kind in ApiError, RequestValidationError, HTTPException, Exception:
        app.add_exception_handler(kind, handle)
    admission, spelling = Admission(llm), Spelling(llm.tokenizer)
    name = str(llm.engine.config.model)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stepllm"}
    card["max_model_len"] = admission.context

    def check_model(model: str | None) -> None:
        if model not in (None, name):
            message = f"there is no model {reprlib.repr(model)}: this server has {name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def reply(body: Body) -> Response:
        check_model(body.model)
        return Reply(loop, admission, Writer(body, name, spelling))

    @app.post("/v1/chat/completions", responses=ANSWERS)
    async def chat(body: ChatRequest) -> Response:
        return reply(body)

    @app.post("/v1/completions", responses=ANSWERS)
    async def complete(body: CompletionRequest) -> Response:
        return reply(body)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return JSONResponse(card)

    return app


def create_app(llm: LLM) -> FastAPI:
    """An app for any ASGI server.

    The engine belongs to the app from its startup to its shutdown, and steps on a new thread.
    """
    loop = EngineLoop(llm.engine)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        thread = loop.start()
        try:
            yield
        finally:
            loop.stop()
            await asyncio.to_thread(thread.join)

    return build_app(llm, loop, lifespan=lifespan)
