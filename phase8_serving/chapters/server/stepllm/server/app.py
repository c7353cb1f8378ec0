"""The routes, and the life of a request that asks for an answer."""

import asyncio
import reprlib
import time

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..llm import LLM
from ..protocol import ApiError
from ..protocol.requests import Body, ChatRequest, CompletionRequest
from ..protocol.responses import Writer
from .admission import Admission
from .engine_loop import EngineLoop
from .errors import handle
from .guard import guard
from .job import Job

MAX_ANSWERS = 256  # in one request: its prompts times n


class Reply(Response):
    """Tokenize, queue, send the answers, and clean up.

    All of it happens while the response is being sent. That keeps it inside one `with` block, which
    frees the request's blocks whether it ends well, fails, or loses its client.
    """

    def __init__(self, loop: EngineLoop, admission: Admission, writer: Writer) -> None:
        super().__init__()
        self.loop, self.admission, self.writer = loop, admission, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self.writer.body
        with self.loop.open_job(count_answers(body)) as job:
            watcher = asyncio.create_task(watch_for_disconnect(receive, job))
            try:
                requests = await asyncio.to_thread(self.admission.requests, self.writer.id, body)
                self.writer.requests = requests
                self.loop.submit(job, requests)
                answers = await job.read()
                await JSONResponse(self.writer.whole(answers))(scope, receive, send)
            finally:
                watcher.cancel()


def count_answers(body: Body) -> int:
    count = body.n * (1 if isinstance(body, ChatRequest) else len(body.prompts))
    if count > MAX_ANSWERS:
        raise ApiError(400, f"prompts times n is {count}, and the limit is {MAX_ANSWERS}", "n")
    return count


async def watch_for_disconnect(receive: Receive, job: Job) -> None:
    """While it waits, a request sends nothing that could fail. So listen."""
    while (await receive())["type"] != "http.disconnect":
        pass
    job.wake(ApiError(499, "the client has gone"))


def build_app(llm: LLM, loop: EngineLoop) -> FastAPI:
    """The routes over an engine loop that somebody else runs."""
    # FastAPI's pages of documentation fetch their scripts from the internet, so they are off.
    app = FastAPI(title="stepllm", docs_url=None, redoc_url=None)
    app.add_middleware(guard)
    for kind in ApiError, RequestValidationError, HTTPException, Exception:
        app.add_exception_handler(kind, handle)
    admission = Admission(llm)
    name = str(llm.engine.config.model)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stepllm"}
    card["max_model_len"] = admission.context

    def reply(body: Body) -> Response:
        if body.model not in (None, name):
            message = f"there is no model {reprlib.repr(body.model)}: this server has {name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return Reply(loop, admission, Writer(body, name))

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return reply(body)

    @app.post("/v1/completions")
    async def complete(body: CompletionRequest) -> Response:
        return reply(body)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    return app
