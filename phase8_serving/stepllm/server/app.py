"""The routes."""

import asyncio
import reprlib
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ..llm import LLM
from .admission import Admission, Body
from .config import ServerConfig
from .engine_loop import EngineLoop
from .errors import ApiError, handle
from .guard import Guard
from .logprobs import Spelling
from .protocol import ChatRequest, CompletionRequest
from .reply import Reply
from .responses import Writer
from .state import snapshot

PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (  # the page loads nothing, and talks to this server only
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)
ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}},
    "4XX": {"description": "Refused. The reason is in `error.message`."},
}


def create_app(llm: LLM, **options: Any) -> FastAPI:
    """An app for any ASGI server. The options are the fields of `ServerConfig`.

    The engine belongs to the app from its startup to its shutdown, and steps on a new thread.
    """
    config = ServerConfig(**options)
    loop = EngineLoop(llm.engine, config.max_queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        thread = threading.Thread(target=loop.run, name="stepllm-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.stop()
            await asyncio.to_thread(thread.join)

    return build_app(llm, loop, config, lifespan=lifespan)


def build_app(llm: LLM, loop: EngineLoop, config: ServerConfig, **settings: Any) -> FastAPI:
    """The routes over an engine loop that somebody else runs."""
    # FastAPI's pages of documentation fetch their scripts from the internet, so they are off.
    app = FastAPI(title="stepllm", docs_url=None, redoc_url=None, **settings)
    app.add_middleware(Guard, config=config)
    for kind in ApiError, RequestValidationError, HTTPException, Exception:
        app.add_exception_handler(kind, handle)
    admission, spelling = Admission(llm), Spelling(llm.tokenizer)
    name = config.served_model_name or str(llm.engine.config.model)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stepllm"}
    card["max_model_len"] = admission.context
    html = PAGE.read_text(encoding="utf-8")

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

    @app.get("/health")
    async def health() -> Response:
        loop.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(loop.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/state")
    async def state() -> Response:
        return JSONResponse(await loop.inspect(snapshot))

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": PAGE_POLICY})

    return app
