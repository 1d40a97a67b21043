"""Errors in OpenAI's shape, or on their routes in Anthropic's or Ollama's."""

from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from xpu_llm.frontend.errors import ApiError
from xpu_llm.serving.http.identity import note_refusal
from xpu_llm.serving.json_writing import json_bytes

OLLAMA_PREFIX = "/api/"

_RETRY_AFTER_SECONDS = 2
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError, path: str = "") -> dict[str, Any]:
    if path.startswith(OLLAMA_PREFIX):
        return {"error": str(error)}
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_KINDS.get(error.status, "invalid_request_error")
        # Anthropic's clients match these words to shorten their history.
        opening = "prompt is too long. " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: ApiError, scope: Scope) -> Response:
    """Also gives the request's line in the log its reason."""
    note_refusal(scope, str(error))
    headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if error.status in (429, 503) else {}
    headers |= {405: {"Allow": "POST"}, 408: {"Connection": "close"}}.get(error.status, {})
    return Response(json_bytes(error_body(error, scope["path"])), error.status, headers, "application/json")
