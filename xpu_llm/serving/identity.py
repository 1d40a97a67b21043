"""Echoes and logs X-Request-Id. It is only a label: nothing is looked up by it."""

import logging
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"
_MOST_LOGGED_CHARACTERS = 200

_log = logging.getLogger(__name__)


def note_outcome(scope: Scope, outcome: str, failed: bool = False) -> None:
    """Adds to the request's line in the log. A failed one is logged even with --disable-log-requests."""
    scope["xpu_llm.outcome"] = outcome, failed


class Identity:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = next((value for name, value in scope["headers"] if name == _HEADER), None)
        label, started, status = given or uuid.uuid4().hex.encode(), time.monotonic(), "no reply"

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (_HEADER, label)]}
            await send(message)

        try:
            await self._app(scope, receive, labelled)
        finally:
            if given or scope["method"] != "GET":  # probes would drown the rest
                outcome, failed = scope.get("xpu_llm.outcome", ("", False))
                _log.log(
                    logging.WARNING if failed else logging.INFO,
                    "Request %s: %s %s, %s after %.2f s. %s",
                    _printable(label.decode("latin-1")),
                    scope["method"],
                    _printable(scope["path"]),
                    status,
                    time.monotonic() - started,
                    outcome,
                )


def _printable(text: str) -> str:
    return text[:_MOST_LOGGED_CHARACTERS].encode("unicode_escape").decode()
