"""OpenAI's API, apart from any server: what a request may hold, and how an answer is written.

May import: sampling_params, scheduling.
"""

from typing import Any


class ApiError(Exception):
    """OpenAI's SDK retries a 5xx, so bad input is never one."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind}
        return {"error": error | {"param": self.param, "code": self.code}}
