"""A refusal leaves in OpenAI's shape. Its SDK retries a 5xx, so bad input is never one."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self) -> Response:
        # Escaped to ASCII: the message may quote the input, which need not be valid Unicode.
        return Response(json.dumps(self.body()), self.status, media_type="application/json")


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, RequestValidationError):
        refusal = explain(error)
    elif isinstance(error, HTTPException):  # no such route, or a body that could not be read
        refusal = ApiError(error.status_code, error.detail)
    else:
        refusal = ApiError(500, "the server has failed: see its log")
    return refusal.response()


def explain(error: RequestValidationError) -> ApiError:
    """An unknown field is the likeliest mistake, so it is named before any other."""
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    where = ".".join(map(str, first["loc"][1:]))[:200]
    return ApiError(400, f"{where or 'the body'}: {first['msg']}", where or None)
