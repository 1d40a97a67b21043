"""Sends a reply while it is generated, and stops generating when the client leaves."""

import asyncio
import logging
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.serving.errors import ApiError, json_bytes, json_response
from xpu_llm.serving.identity import note_outcome
from xpu_llm.serving.renderer import Json, Renderer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_KEEP_ALIVE_SECONDS = 1
_SCOPE_KEY = "xpu_llm.replies"


class Reply(Response):
    """To the framework it is sent at once. `SendsReplies` sends it when the framework has returned.

    The framework holds a request's body in three forms until then, which in a queue is most of the memory.
    """

    def __init__(self, renderer: Renderer, stream: bool) -> None:
        super().__init__()
        self._renderer = renderer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SCOPE_KEY].append(self)

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        sending = asyncio.create_task(
            self._send_events(scope, send) if self._stream else self._send_whole(scope, receive, send)
        )
        watching = asyncio.create_task(disconnected())
        note_outcome(scope, "The client left.")
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._renderer.generation.close()
            sending.cancel()
            watching.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._renderer.whole())
            note_outcome(scope, self._renderer.generation.summary())
        except Exception as error:
            response = _noted(scope, error).response(scope["path"])
        await response(scope, receive, send)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        quiet = True

        async def write(body: bytes) -> None:
            nonlocal quiet
            quiet = False
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def keep_alive() -> None:
            """With blank lines: some clients parse a comment as JSON."""
            nonlocal quiet
            while True:
                quiet = True
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if quiet:
                    await write(b"\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._renderer.chunks()) as chunks:
                async for chunk in chunks:
                    await write(self._event(chunk))
            note_outcome(scope, self._renderer.generation.summary())
        except Exception as error:  # the status is sent, so only an event can say what happened
            await write(b"".join(map(self._event, self._renderer.error_chunks(_noted(scope, error)))))
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": self._renderer.ending})

    def _event(self, chunk: Json) -> bytes:
        line = json_bytes(chunk)
        for separator in "\x85\u2028\u2029":  # some clients split lines at these too
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
        name = f"event: {chunk['type']}\n".encode() if self._renderer.names_events else b""
        return name + b"data: " + line + b"\n\n"


class SendsReplies:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replies: list[Reply] = []
        inner = {**scope, _SCOPE_KEY: replies}
        await self._app(inner, receive, send)
        inner.clear()  # the framework leaves cycles in there, which only a full collection would free
        for reply in replies:
            await reply.send(scope, receive, send)


def _noted(scope: Scope, error: Exception) -> ApiError:
    if not isinstance(error, ApiError):
        logging.getLogger(__name__).error("A reply failed", exc_info=error)
        error = ApiError(f"The server failed: {error!r}", status=500)
    note_outcome(scope, f"Failed: {error}", failed=True)
    return error
