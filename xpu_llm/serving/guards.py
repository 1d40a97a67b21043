"""Checks that come before a request is parsed: the API key and the size of the body."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpu_llm.serving.errors import ApiError


class Guards:
    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            if scope["path"] != "/health":
                self._check_key(Headers(scope=scope))
            unread = [await self._read_body(Request(scope, receive))]
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            key.encode("latin-1"), self._api_key.encode()
        ):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _read_body(self, request: Request) -> bytes:
        pieces, size = [], 0
        # Read to the end even when it is too long: most clients see no reply before that.
        async for piece in request.stream():
            size += len(piece)
            if size <= self._max_body_bytes:
                pieces.append(piece)
        if size > self._max_body_bytes:
            raise ApiError(
                f"The request has {size} bytes, far beyond this model's maximum context length. "
                f"The limit is {self._max_body_bytes} bytes."
            )
        return b"".join(pieces)
