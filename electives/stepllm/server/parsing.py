"""A large body is parsed on a spare thread, so that the other clients' streams carry on."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from .errors import explain

LARGE_BYTES = 2**14


class ParsingAside(APIRoute):
    """FastAPI parses a body and calls the route in one coroutine, so all of that moves."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parse(request: Request) -> Response:
            try:
                return await handler(request)
            except RequestValidationError as error:
                raise explain(error) from None

        async def route(request: Request) -> Response:
            if request.method == "POST" and len(await request.body()) > LARGE_BYTES:
                return await asyncio.to_thread(lambda: asyncio.run(parse(request)))
            return await parse(request)

        return route
