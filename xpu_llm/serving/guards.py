"""Checks that come before a request is parsed: the API key, and the body's size and depth."""

import secrets
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpu_llm.serving.errors import ApiError, context_exceeded

_LEAST_BODY_LIMIT_BYTES = 1 << 20
_BODY_BYTES_PER_TOKEN = 32
_MOST_DISCARDED_BYTES = 64 << 20
_MAX_NESTING = 128
_OPEN_PATHS = ("/health", "/live", "/metrics")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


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
            if scope["path"] not in _OPEN_PATHS:
                self._check_key(Headers(scope=scope))
            unread = [await self._read_body(Request(scope, receive))]
            _check_nesting(unread[0])
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in given):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _read_body(self, request: Request) -> bytes:
        pieces, size = [], 0
        announced = int(request.headers.get("content-length", 0))
        # Within reason, read to the end even when it is too long: most clients see no reply before that.
        most_read = self._max_body_bytes + _MOST_DISCARDED_BYTES
        if announced <= most_read:
            async for piece in request.stream():
                if (size := size + len(piece)) <= self._max_body_bytes:
                    pieces.append(piece)
                elif size > most_read:
                    break
        if (size := max(size, announced)) > self._max_body_bytes:
            detail = f"the request has {size} bytes, and more than {self._max_body_bytes} are not read"
            raise context_exceeded(self._context, detail, "prompt")
        return b"".join(pieces)


def _check_nesting(body: bytes) -> None:
    """Templates, schemas and parsers all recurse."""
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    depths = accumulate(memoryview(outside_strings.translate(_DEPTH_CHANGES)).cast("b"))
    if max(depths, default=0) > _MAX_NESTING:
        raise ApiError(f"The body is nested more than {_MAX_NESTING} levels deep.")
