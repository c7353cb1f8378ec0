"""A site can point its name at 127.0.0.1 (DNS rebinding), but `Host` still gives that name away."""

import re
import reprlib
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError, log_refusal

LOOPBACK = re.compile(r"(::ffff:)?127\..*|::1")
NO_SITE = re.compile(r"|(.+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\]")  # an address is nobody's name


def check_hosts(app: ASGIApp, allowed: Sequence[str]) -> ASGIApp:
    """With no list of names, only a request that comes over loopback is checked."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        is_local = LOOPBACK.fullmatch((scope.get("server") or [""])[0])
        if scope["type"] == "http" and (is_local or allowed) and "*" not in allowed:
            name = name_in(Headers(scope=scope).get("host", ""))
            if not NO_SITE.fullmatch(name) and name not in allowed:
                message = f"the Host {name[:99]!r} is not ours: use localhost, or --allowed-hosts"
                error = ApiError(403, message, code="host_not_allowed")
                log_refusal(scope, error)
                return await error.response()(scope, receive, send)
        await app(scope, receive, send)

    return checked


def name_in(host: str) -> str:
    """Without its port, or the dot that may end a full name."""
    return re.sub(r"\.?(:\d*)?$", "", host.lower())


def checked_hosts(hosts: Sequence[str]) -> list[str]:
    if not isinstance(hosts, list | tuple):
        raise ValueError(f"allowed_hosts must be a list, got {reprlib.repr(hosts)}")
    for host in hosts:
        if not re.fullmatch(r"\*|[\w.-]+(:\d+)?", str(host), re.ASCII):
            raise ValueError(f"an allowed host is * or a name like llm.example.com, got {host!r}")
    return [name_in(str(host)) for host in hosts]
