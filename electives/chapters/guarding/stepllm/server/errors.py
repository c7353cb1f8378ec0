"""Every failure leaves in OpenAI's shape. Its SDK retries a 5xx, so bad input is never one."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": TYPES.get(self.status, kind)}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        if self.status == 429:
            headers = {"Retry-After": "1"}
        # Escaped to ASCII: the message may quote the input, which need not be valid Unicode.
        return Response(json.dumps(self.body()), self.status, headers, "application/json")


async def handle(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, HTTPException):  # no such route, or a body that the parser gave up on
        message = f"{request.method} {request.scope['path'][:100]}: {error.detail}"
        if error.__cause__:
            message += f": {error.__cause__}"
        refusal, headers = ApiError(error.status_code, message), error.headers
    else:
        refusal = ApiError(500, "the server has failed: see its log")
    log_refusal(request.scope, refusal)
    return refusal.response(headers)


def log_refusal(scope: Scope, error: ApiError) -> None:
    """Only our own words: the message, an unknown field and an unknown path may be the user's."""
    if error.status != 499:  # the client has gone, and was refused nothing
        route = getattr(scope.get("route"), "path", "a request")
        cause = error.code or error.param or HTTPStatus(error.status).phrase
        logging.getLogger(__name__).warning("Refused %s: %d (%s)", route, error.status, cause)


def explain(error: RequestValidationError) -> ApiError:
    """Pydantic complains once for each type that a field could have. Keep the nearest misses."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        reason = f"{first['ctx']['error']} at character {first['loc'][1]}"
        return ApiError(400, f"the body is not valid JSON: {reason}")
    if len(first["loc"]) < 2:
        return ApiError(
            400, "the body must be a JSON object, sent as Content-Type application/json"
        )
    field = first["loc"][1]
    misses = [(path(e["loc"]), e["msg"]) for e in error.errors() if e["loc"][1] == field]
    # The type that got deepest into the value, and then furthest along it, is the one meant.
    where = max((p for p, _ in misses), key=lambda p: (len(p), [s for s in p if type(s) is int]))
    reasons = dict.fromkeys(reason for place, reason in misses if place == where)
    return ApiError(400, f"{'.'.join(map(str, where))[:200]}: {', or '.join(reasons)}", field)


def path(location: tuple[str | int, ...]) -> list[str | int]:
    """Where in the body an error is. Pydantic also lists the types it tried, such as list[str]."""
    steps = [step for step in location[1:] if step not in ("str", "int", "float", "bool")]
    return [step for step in steps if isinstance(step, int) or step.isidentifier()]
