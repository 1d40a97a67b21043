"""Sends a reply while it is generated, and stops generating when the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from xpu_llm.frontend.errors import ApiError, as_api_error
from xpu_llm.frontend.generation import Generation, Oversight
from xpu_llm.serving.http.identity import note_outcome
from xpu_llm.serving.json_writing import json_pieces
from xpu_llm.serving.renderer import Json, Renderer
from xpu_llm.serving.reply_budget import Account

_Result = TypeVar("_Result")

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_KEEP_ALIVE_SECONDS = 1
_PIECE_BYTES = 16 << 10
_HELD_PER_BYTE = 8  # of JSON, while the objects that it was made from are still there


async def until_the_client_leaves(work: Coroutine[Any, Any, _Result], receive: Receive) -> _Result:
    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(work), asyncio.create_task(disconnected())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise ClientDisconnect
        result: _Result = tasks[0].result()
        return result
    finally:
        while tasks:  # emptied, since a task's exception refers to this frame
            tasks.pop().cancel()


class Reply(ABC):
    arrived = 0.0  # when its request did, by time.monotonic
    held_bytes = 0  # from now until it is sent
    known_bytes = 0  # of its tokens, as far as they are known to be held all at once
    with_images: Generation | None = None  # they must be decoded before it is sent

    @abstractmethod
    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        """Raises ApiError only before anything is sent."""


class JsonReply(Reply):
    def __init__(self, value: Json, held_bytes: int = 0) -> None:
        self._value, self.held_bytes = value, held_bytes

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        await until_the_client_leaves(_send_json(self._value, send, account), receive)
        note_outcome(scope, "")


class GeneratedReply(Reply):
    def __init__(self, renderer: Renderer, stream: bool) -> None:
        self._renderer, self._stream = renderer, stream
        self.held_bytes = renderer.held_bytes
        self.with_images = renderer.generation if renderer.generation.tiles else None
        self.known_bytes = 0 if stream else renderer.generation.scored_prompts_bytes

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        generation = self._renderer.generation
        sending = self._send_events if self._stream else self._send_whole
        try:
            generation.start(oversight)
            await until_the_client_leaves(sending(scope, send, account), receive)
        finally:
            generation.close()

    async def _send_whole(self, scope: Scope, send: Send, account: Account) -> None:
        try:
            whole = await self._renderer.whole()
        except Exception as error:
            raise _noted(scope, error) from None
        account.fail = None
        await _send_json(whole, send, account)
        note_outcome(scope, self._renderer.generation.summary())

    async def _send_events(self, scope: Scope, send: Send, account: Account) -> None:
        renderer, quiet, is_writing = self._renderer, True, False

        async def write(body: bytes) -> None:
            nonlocal quiet, is_writing
            quiet, is_writing = False, True
            await _write(body, send, account)
            is_writing = False

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                quiet = True
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if quiet and not (is_writing or account.connection.is_unread):
                    await _write(renderer.filler(), send, account)

        headers = [(b"content-type", renderer.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            async with aclosing(renderer.chunks()) as chunks:
                async for chunk in chunks:
                    await write(renderer.framed(chunk))
            note_outcome(scope, renderer.generation.summary())
        except Exception as error:  # the status is sent, so only an event can say what happened
            await write(b"".join(map(renderer.framed, renderer.error_chunks(_noted(scope, error)))))
        finally:
            keeping_alive.cancel()
        account.fail = None
        await send({"type": "http.response.body", "body": renderer.ending})


async def _send_json(value: Json, send: Send, account: Account) -> None:
    """A large one is encoded only as fast as it is read."""
    pieces = json_pieces(value, _PIECE_BYTES)
    piece, headers = next(pieces), [(b"content-type", b"application/json")]
    if is_all := len(piece) < _PIECE_BYTES:
        headers.append((b"content-length", b"%d" % len(piece)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while piece and not is_all:
        await _write(piece, send, account)
        await asyncio.sleep(0)
        piece = next(pieces, b"")
    await send({"type": "http.response.body", "body": piece})


async def _write(data: bytes, send: Send, account: Account) -> None:
    for start in range(0, len(data), _PIECE_BYTES):
        if must_wait := account.connection.is_unread:
            account.set_writing(min(_HELD_PER_BYTE * len(data), len(data) + _HELD_PER_BYTE * _PIECE_BYTES))
        piece = data[start : start + _PIECE_BYTES]
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        if must_wait:
            account.set_writing(0)


def _noted(scope: Scope, error: Exception) -> ApiError:
    known = as_api_error(error)
    note_outcome(scope, f"Failed: {known}", failed=True)
    return known
