"""Every failure becomes a response in OpenAI's shape."""

import json

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..protocol import ApiError


def response_to(error: ApiError) -> Response:
    # Escaped to ASCII: the message may quote the input, which need not be valid Unicode.
    return Response(json.dumps(error.body()), error.status, media_type="application/json")


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, RequestValidationError):
        refusal = explain(error)
    elif isinstance(error, HTTPException):  # no such route, or a body that could not be read
        refusal = ApiError(error.status_code, error.detail)
    else:
        refusal = ApiError(500, "the server has failed: see its log")
    return response_to(refusal)


def explain(error: RequestValidationError) -> ApiError:
    """An unknown field is the likeliest mistake, so it is named before any other."""
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    where = ".".join(map(str, first["loc"][1:]))[:200]
    return ApiError(400, f"{where or 'the body'}: {first['msg']}", where or None)
