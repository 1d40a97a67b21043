"""Why a request is refused or fails."""

import logging

_MOST_CHARACTERS = 2000  # a message may quote the request


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        # JSON can carry surrogates that UTF-8 cannot.
        super().__init__(message[:_MOST_CHARACTERS].encode(errors="replace").decode())
        self.status = status
        self.param = param and param[:_MOST_CHARACTERS].encode(errors="replace").decode()
        self.code = code


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(f"The server failed: {error!r}", status=500)


def context_exceeded(context: int, detail: str, param: str) -> ApiError:
    # Agents match the words "maximum context length" to shorten their history.
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
