"""Which web pages may use the server.

A browser lets a page read from another origin (scheme, host and port) only if the server's headers
say so. That is all that keeps any site that you visit from using the model on your machine.
"""

import re
import reprlib
from collections.abc import Sequence

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?")


def checked_origins(origins: Sequence[str]) -> list[str]:
    """As a browser writes them. Any other would match nothing, and never say why."""
    if not isinstance(origins, list | tuple):
        raise ValueError(f"allowed_origins must be a list, got {reprlib.repr(origins)}")
    checked = [str(origin).lower().removesuffix("/") for origin in origins]
    for origin in checked:
        if not ORIGIN.fullmatch(origin):
            raise ValueError(f"an origin is * or like http://localhost:3000, got {origin!r}")
    return [re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin) for origin in checked]


def allow_origins(app: FastAPI, origins: Sequence[str]) -> None:
    """Call this last, which puts it first: a browser asks for permission without the API key."""
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=checked_origins(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
