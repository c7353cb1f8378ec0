"""The life of one request: take a place, tokenize, queue, send what comes, and clean up.

All of it happens while the response is being sent. That keeps it inside one `with` block, which
frees the request's blocks whether it ends well, fails, or loses its client.
"""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .admission import Admission, Body
from .engine_loop import EngineLoop
from .errors import ApiError
from .job import Job
from .protocol import ChatRequest
from .responses import Writer
from .sse import event

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


class Reply(Response):
    def __init__(self, loop: EngineLoop, admission: Admission, writer: Writer) -> None:
        super().__init__()
        self.loop, self.admission, self.writer = loop, admission, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self.writer.body
        with self.loop.open_job(count_answers(body), body.stream) as job:
            watcher = asyncio.create_task(watch_for_disconnect(receive, job))
            try:
                requests = await asyncio.to_thread(self.admission.requests, self.writer.id, body)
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
        content = await asyncio.to_thread(self.writer.whole, deltas, job)
        return JSONResponse(content, headers=headers)

    async def _stream(self, job: Job, send: Send) -> None:
        headers = [*STREAM_HEADERS, (b"x-request-id", self.writer.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for text in self._events(job):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})

    async def _events(self, job: Job) -> AsyncIterator[str]:
        try:
            async for deltas in job.read():
                yield "".join(map(self.writer.chunk, deltas))
            yield self.writer.ending(job)
        except ApiError as error:  # the status 200 has gone out, so the error travels as an event
            yield event(error.body())


def count_answers(body: Body) -> int:
    return body.n * (1 if isinstance(body, ChatRequest) else len(body.prompts))


async def watch_for_disconnect(receive: Receive, job: Job) -> None:
    """A request that is queued, or not streamed, sends nothing that could fail. So listen."""
    while (await receive())["type"] != "http.disconnect":
        pass
    job.wake(ApiError(499, "the client has gone"))
