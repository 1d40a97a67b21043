"""Reads the bodies of requests, all within one budget and each within a deadline."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from xpu_llm.base.sizes import MIB
from xpu_llm.frontend.errors import ApiError, context_exceeded
from xpu_llm.frontend.protocol.media import drop_base64
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.pooling import MORE_TEXT_BYTES
from xpu_llm.memory.reserves import bodies_bytes, max_body_bytes
from xpu_llm.serving.http.connections import Connection, connection_of
from xpu_llm.serving.http.turns import Turns
from xpu_llm.serving.images.intake import Album

SMALL_BODY_BYTES = 8 << 10  # within a connection's own share, so it never waits
_MOST_MEDIA_BYTES = 128 * MIB
# An upload must gain so much in that time, and in the shorter one while others wait for room.
_PROGRESS_BYTES, _DEADLINE_SECONDS, _CONTENDED_SECONDS = 64 << 10, 30, 1


class Uploads:
    def __init__(self, plans: Sequence[Plan]) -> None:
        """A body's model is not known until it is read, so the largest counts."""
        sizes = [(plan.limits, MORE_TEXT_BYTES if plan.config.pooling else 0) for plan in plans]
        self.context = max(limits.max_model_len for limits, _ in sizes)
        self._most_bytes = max(max_body_bytes(limits) + more for limits, more in sizes)
        self._budget = Turns(max(bodies_bytes(limits) + more for limits, more in sizes))

    @asynccontextmanager
    async def body(self, scope: Scope, receive: Receive, album: Album | None) -> AsyncIterator[bytearray]:
        """It counts against the budget, and has its content, until the block ends.

        The base64 of a large one goes to the album, or without one is dropped.
        """
        connection, headers = connection_of(scope), Headers(scope=scope)
        announced = int(headers.get("content-length", 0))
        if announced > self._most_bytes + _MOST_MEDIA_BYTES:
            raise self._too_large(announced)
        if album and announced > self._most_bytes:
            await _wait_for_room(album.files_room.wait_for(announced), connection)
        # A chunked body may turn out to have any size.
        held = self._most_bytes if "transfer-encoding" in headers else min(announced, self._most_bytes)
        if held := held if held > SMALL_BODY_BYTES else 0:
            await _wait_for_room(self._budget.acquire(held), connection)
        body = bytearray()
        try:
            await self._read(body, receive, connection, album, holds_room=held > 0)
            unused, held = max(0, held - len(body)), min(held, len(body))
            self._budget.release(unused)
            connection.idle_since = None
            yield body
        finally:
            body.clear()
            self._budget.release(held)

    async def _read(
        self, body: bytearray, receive: Receive, connection: Connection, album: Album | None, holds_room: bool
    ) -> None:
        size = size_at_progress = seen = 0
        progress_at, has_more, fits = time.monotonic(), True, True
        budgets = [self._budget] * holds_room
        budgets += [album.files_room.turns] if album and album.files_room.size else []
        take_base64 = album.attachments.take_from if album else drop_base64
        connection.is_uploading = True
        try:
            # Within reason, read to the end even when it is too long: most clients see no reply before that.
            while has_more and size <= self._most_bytes + _MOST_MEDIA_BYTES:
                piece, has_more = await _next_piece(receive)
                if (size := size + len(piece)) >= size_at_progress + _PROGRESS_BYTES:
                    size_at_progress, progress_at = size, time.monotonic()
                elif has_more:
                    _check_pace(time.monotonic() - progress_at, budgets, size)
                body += piece if fits else b""
                if fits and size > self._most_bytes:
                    take_base64(body, seen)
                    seen, fits = len(body), len(body) <= self._most_bytes
        finally:
            connection.is_uploading = False
        if has_more or not fits:
            raise self._too_large(size)
        if album:
            album.attachments.finish()

    def _too_large(self, size: int) -> ApiError:
        limits = f"{self._most_bytes} bytes of text and {_MOST_MEDIA_BYTES} of images and files"
        return context_exceeded(self.context, f"the request has {size} bytes; it may have {limits}", "prompt")


async def _wait_for_room(room: Awaitable[None], connection: Connection) -> None:
    connection.transport.pause_reading()
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            await room
    except TimeoutError:
        raise ApiError("Too many large requests are arriving. Try again later.", status=503) from None
    finally:
        connection.transport.resume_reading()


def _check_pace(seconds: float, budgets: list[Turns], size: int) -> None:
    """`budgets` are those in which the upload holds room."""
    if seconds >= (_CONTENDED_SECONDS if any(one.is_contended for one in budgets) else _DEADLINE_SECONDS):
        raise ApiError(f"The request's body stalled after {size} bytes. Send it again.", status=408)


async def _next_piece(receive: Receive) -> tuple[bytes, bool]:
    """And whether more is to come. It is empty after a short while without any."""
    try:
        async with asyncio.timeout(_CONTENDED_SECONDS / 4):
            message = await receive()
    except TimeoutError:
        return b"", True
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)
