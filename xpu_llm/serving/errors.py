"""Errors in OpenAI's shape, or on its routes in Anthropic's."""

import logging
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from xpu_llm.serving.identity import note_refusal
from xpu_llm.serving.json_writing import json_bytes

_RETRY_AFTER_SECONDS = 2
_MOST_CHARACTERS = 2000  # a message may quote the request
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        # JSON can carry surrogates that UTF-8 cannot.
        super().__init__(message[:_MOST_CHARACTERS].encode(errors="replace").decode())
        self.status = status
        self.param = param and param[:_MOST_CHARACTERS].encode(errors="replace").decode()
        self.code = code

    def body(self, path: str = "") -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
            # Anthropic's clients match these words to shorten their history.
            opening = "prompt is too long. " if self.code == "context_length_exceeded" else ""
            return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> Response:
        """Also gives the request's line in the log its reason."""
        note_refusal(scope, str(self))
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if self.status in (429, 503) else {}
        headers |= {405: {"Allow": "POST"}, 408: {"Connection": "close"}}.get(self.status, {})
        return Response(json_bytes(self.body(scope["path"])), self.status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(f"The server failed: {error!r}", status=500)


def context_exceeded(context: int, detail: str, param: str) -> ApiError:
    # Agents match the words "maximum context length" to shorten their history.
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
