"""Errors in OpenAI's shape."""

from typing import Any

import msgspec
from starlette.responses import Response

_RETRY_AFTER_SECONDS = 2


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote the request, and JSON can carry surrogates that UTF-8 cannot.
        super().__init__(message.encode(errors="replace").decode())
        self.status = status
        self.param = param and param.encode(errors="replace").decode()
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if self.status in (429, 503) else None
        return Response(msgspec.json.encode(self.body()), self.status, headers, "application/json")


def context_exceeded(context: int, detail: str, param: str) -> ApiError:
    # Agents match the words "maximum context length" to shorten their history.
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
