"""Echoes and logs X-Request-Id. It is only a label: nothing is looked up by it."""

import logging
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpu_llm.serving.http.connections import connection_of

_HEADER = b"x-request-id"
_MOST_LOGGED_CHARACTERS = 200
_MOST_OUTCOME_CHARACTERS = 1000

_log = logging.getLogger(__name__)


def note_outcome(scope: Scope, outcome: str, failed: bool = False) -> None:
    """Adds to the request's line in the log. A failed one is logged even with --disable-log-requests."""
    scope["xpu_llm.outcome"] = outcome, failed


def note_refusal(scope: Scope, reason: str) -> None:
    """Unless the request was accepted, and its failure has been noted."""
    if not scope.get("xpu_llm.outcome", ("", False))[1]:
        note_outcome(scope, reason)


class Identity:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _HEADER), None)
        label, started, status = given or uuid.uuid4().hex.encode(), time.monotonic(), 0

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (_HEADER, label)]}
            await send(message)

        try:
            await self._app(scope, receive, labelled)
        finally:
            connection_of(scope).idle_since = time.monotonic()
            # Probes, and the page's rendering, would drown the rest.
            is_routine = scope["method"] in ("GET", "HEAD") or scope["path"] == "/page/markdown"
            if given or not is_routine or status in range(400, 500):
                outcome, failed = scope.get("xpu_llm.outcome", ("", False))
                _log.log(
                    logging.WARNING if failed else logging.INFO,
                    "Request %s: %s %s, %s after %.2f s. %s",
                    _printable(label.decode("latin-1")),
                    scope["method"],
                    _printable(scope["path"]),
                    status or "no reply",
                    time.monotonic() - started,
                    _printable(outcome, _MOST_OUTCOME_CHARACTERS),
                )


def _printable(text: str, most: int = _MOST_LOGGED_CHARACTERS) -> str:
    return text[:most].encode("unicode_escape").decode()
