"""What is checked before a request is parsed: whom it is addressed to, and its size."""

import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..protocol import ApiError
from .errors import response_to

MAX_BODY_BYTES = 2 * 2**20
LOOPBACK = re.compile(r"(::ffff:)?127\..*|::1")
NO_SITE = re.compile(r"|(.+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\]")  # an address is nobody's name


def guard(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
            return message

        # A site can point its name at 127.0.0.1 (DNS rebinding), but `Host` still gives it away.
        if scope["type"] == "http" and LOOPBACK.fullmatch((scope.get("server") or [""])[0]):
            name = re.sub(r"\.?(:\d*)?$", "", Headers(scope=scope).get("host", "").lower())
            if not NO_SITE.fullmatch(name):
                error = ApiError(403, f"use localhost, not {name[:99]!r}", code="host_not_allowed")
                return await response_to(error)(scope, receive, send)
        await app(scope, counted, send)

    return guarded
