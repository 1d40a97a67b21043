"""Sends a reply while it is generated, and stops generating when the client leaves."""

import asyncio
import logging
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.rendering import Json, Renderer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Reply(Response):
    def __init__(self, renderer: Renderer, stream: bool) -> None:
        super().__init__()
        self._renderer = renderer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        sending = asyncio.create_task(
            self._send_events(send) if self._stream else self._send_whole(scope, receive, send)
        )
        watching = asyncio.create_task(disconnected())
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            watching.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = Response(
                msgspec.json.encode(await self._renderer.whole()), media_type="application/json"
            )
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def event(data: Json) -> None:
            # Some clients split lines at these characters too, so they must not appear as such.
            line = msgspec.json.encode(data)
            for separator in "\x85\u2028\u2029":
                line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
            await send({"type": "http.response.body", "body": b"data: " + line + b"\n\n", "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with aclosing(self._renderer.chunks()) as chunks:
                async for chunk in chunks:
                    await event(chunk)
        except ApiError as error:
            await event(error.body())
        except Exception as error:  # the status is sent, so only an event can say what happened
            logging.getLogger(__name__).exception("A stream failed")
            await event(ApiError(f"The server failed: {error!r}", status=500).body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
