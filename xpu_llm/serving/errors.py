"""Errors in OpenAI's shape, or on its routes in Anthropic's."""

import json
from typing import Any

import msgspec
from starlette.responses import Response

_RETRY_AFTER_SECONDS = 2
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def json_bytes(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # it quotes a request, and JSON can carry surrogates that UTF-8 cannot
        return json.dumps(value).encode()


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_bytes(value), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote the request, and JSON can carry surrogates that UTF-8 cannot.
        super().__init__(message.encode(errors="replace").decode())
        self.status = status
        self.param = param and param.encode(errors="replace").decode()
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

    def response(self, path: str = "") -> Response:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if self.status in (429, 503) else None
        return json_response(self.body(path), self.status, headers)


def context_exceeded(context: int, detail: str, param: str) -> ApiError:
    # Agents match the words "maximum context length" to shorten their history.
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
