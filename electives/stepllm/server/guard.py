"""What is checked before a request is parsed: its key, size and host, and that it arrives."""

import asyncio
import logging
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..protocol import ApiError
from ..server_config import checked_hosts, name_in
from .errors import handle

OPEN_PATHS = "/", "/health"
LOOPBACK = re.compile(r"(::ffff:)?127\..*|::1")
NO_SITE = re.compile(r"|(.+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\]")  # an address is nobody's name
LINGER_SECONDS = 5
SILENCE_SECONDS = 20  # before a request, or in the middle of one
ACCEPT_AT_ONCE = 8
SPARE_DESCRIPTORS = 96  # for the rest of the process, and for connections not yet counted


class Guard:
    """Plain ASGI middleware, which every request passes on its way to the routes.

    Starlette's `BaseHTTPMiddleware` would hide from them that a client has gone, and the engine
    would go on writing answers for nobody.
    """

    def __init__(
        self, app: ASGIApp, api_key: str | None, max_body_bytes: int, hosts: Sequence[str] = ()
    ) -> None:
        self.app, self.api_key, self.max_body_bytes = app, api_key, max_body_bytes
        self.hosts = checked_hosts(hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        upload, body = request.stream(), bytearray()
        try:
            # Behind a proxy, or mounted in another app, every path has a prefix.
            if scope["path"].removeprefix(scope.get("root_path", "")) not in OPEN_PATHS:
                self._check_key(request.headers.get("authorization", ""))
            self._check_size(int(request.headers.get("content-length", 0)))
            async for piece in upload:  # a body sent in chunks does not say how long it is
                body += piece
                self._check_size(len(body))
            self._check_host(request)
        except ClientDisconnect:
            return
        except ApiError as error:
            return await refuse(await handle(request, error), upload, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)

    def _check_key(self, authorization: str) -> None:
        if self.api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        # `==` stops at the first wrong byte, and the time it took would tell a guesser which.
        right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not right:
            message = "a missing or wrong API key: send the header 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"the body is larger than max_body_bytes, {self.max_body_bytes}"
            raise ApiError(413, message, code="request_too_large")

    def _check_host(self, request: Request) -> None:
        """A site can point its name at 127.0.0.1 (DNS rebinding), but `Host` gives it away."""
        is_local = LOOPBACK.fullmatch((request.scope.get("server") or [""])[0])
        if (is_local or self.hosts) and "*" not in self.hosts:
            name = name_in(request.headers.get("host", ""))
            if not NO_SITE.fullmatch(name) and name not in self.hosts:
                message = f"the Host {name[:99]!r} is not ours: use localhost, or --allowed-hosts"
                raise ApiError(403, message, code="host_not_allowed")


async def refuse(reply: Response, upload: AsyncIterator[bytes], send: Send) -> None:
    """Answer at once, then discard what is still arriving.

    Most clients read nothing until they have sent everything. If we hung up on them, they would
    see a broken pipe instead of the reason.
    """
    head = {"status": reply.status_code, "headers": reply.raw_headers}
    await send({"type": "http.response.start", **head})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(LINGER_SECONDS):
            async for _ in upload:
                pass
    await send({"type": "http.response.body"})


class Connection(H11Protocol):
    """Connections that send no request must not crowd out those that do.

    Each takes a file descriptor, and a process may have only 1,024, or 256 on a Mac. Uvicorn would
    wait for ever for a request, and once they are used up it can accept nobody.
    """

    _timer: asyncio.TimerHandle | None = None
    last_active = 0.0

    @property
    def being_answered(self) -> bool:
        cycle = self.cycle  # Uvicorn's record of the latest request
        return bool(cycle and not cycle.more_body and not cycle.response_complete)

    @property
    def waits_for_us(self) -> bool:
        return self.being_answered and not self.flow.write_paused

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > max_connections():
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self._start_timer()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._stop_timer()  # Uvicorn's keep-alive takes over
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(SILENCE_SECONDS, self._drop_if_silent)

    def _stop_timer(self) -> None:
        self.last_active = time.monotonic()
        if self._timer:
            self._timer.cancel()

    def _drop_if_silent(self) -> None:
        if not self.being_answered:
            self.transport.abort()

    def _make_room(self) -> None:
        """Drop the one that has been idle longest. If all others are busy, that is this one."""
        idle = (c for c in self.connections if isinstance(c, Connection) and not c.being_answered)
        victim = min(idle, key=lambda connection: connection.last_active)
        if victim is self:
            logging.getLogger(__name__).warning("Refused a connection: raise ulimit -n for more")
        self.connections.discard(victim)
        victim.transport.abort()


def max_connections() -> int:
    if sys.platform == "win32":  # which has no such limit
        return 2**16
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**16 if limit == resource.RLIM_INFINITY else max(limit - SPARE_DESCRIPTORS, limit // 2)
