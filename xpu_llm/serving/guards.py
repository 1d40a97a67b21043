"""Checks that come before a request is parsed: the API key and the size of the body."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpu_llm.serving.errors import ApiError, context_exceeded

_LEAST_BODY_LIMIT_BYTES = 1 << 20
_BODY_BYTES_PER_TOKEN = 32


class Guards:
    def __init__(self, app: ASGIApp, api_key: str | None, context: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_body_bytes = max(_LEAST_BODY_LIMIT_BYTES, _BODY_BYTES_PER_TOKEN * context)
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            if scope["path"] not in ("/health", "/live"):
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
            detail = f"the request has {size} bytes, and more than {self._max_body_bytes} are not read"
            raise context_exceeded(self._context, detail, "prompt")
        return b"".join(pieces)
