"""A site can point its name at 127.0.0.1 (DNS rebinding), but `Host` still gives that name away."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError

LOOPBACK = re.compile(r"(::ffff:)?127\..*|::1")
NO_SITE = re.compile(r"|(.+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\]")  # an address is nobody's name


def check_hosts(app: ASGIApp) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and LOOPBACK.fullmatch((scope.get("server") or [""])[0]):
            name = re.sub(r"\.?(:\d*)?$", "", Headers(scope=scope).get("host", "").lower())
            if not NO_SITE.fullmatch(name):
                error = ApiError(403, f"use localhost, not {name[:99]!r}", code="host_not_allowed")
                return await error.response()(scope, receive, send)
        await app(scope, receive, send)

    return checked
