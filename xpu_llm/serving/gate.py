"""The way in for every route that has a body: it is read, prepared on a thread, and answered."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.frontend.errors import ApiError, as_api_error
from xpu_llm.frontend.generation import Oversight, check_open
from xpu_llm.frontend.images.pictures import GATHER
from xpu_llm.frontend.lean_loading import return_freed_memory
from xpu_llm.frontend.protocol.body import ModelRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.serving.decoding import NOT_JSON, decoded
from xpu_llm.serving.http.errors import error_response
from xpu_llm.serving.http.identity import note_outcome
from xpu_llm.serving.http.uploads import SMALL_BODY_BYTES, Uploads
from xpu_llm.serving.images.intake import Album, Intake, NotGatheredError
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.preparer import Preparer
from xpu_llm.serving.reply import Reply, until_the_client_leaves
from xpu_llm.serving.reply_budget import ReplyBudget

_Request = TypeVar("_Request", bound=ModelRequest)
_Prepare = Callable[[_Request, Headers], Reply]
_TRIMMED_FROM_BYTES = 128 << 10
_JSON_TYPES = ("application/json", "+json")


class Gate:
    """Not FastAPI's routing, which would parse every body at once, on the event loop, and keep them all."""

    def __init__(
        self,
        others: ASGIApp,
        model: ServedModel,
        metrics: Metrics,
        more_text_bytes: int = 0,
        more_reply_bytes: int = 0,
    ) -> None:
        """The last two are beyond the usual room for bodies and for replies."""
        self.model = model
        self.routes: dict[str, tuple[type[ModelRequest], _Prepare[Any]]] = {}
        self._others = others
        self._metrics = metrics
        self._uploads = Uploads(model.engine.requests.limits, more_text_bytes)
        self._replies = ReplyBudget(model.engine.requests.limits, more_reply_bytes)
        self._preparer = Preparer()
        self._images = Intake(model.engine, model.images.fetcher) if model.images else None

    def post(self, path: str, kind: type[_Request]) -> Callable[[_Prepare[_Request]], None]:
        """Decorates a function that runs on the thread, perhaps several times for one request."""
        return lambda prepare: self.routes.update({path: (kind, prepare)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/") not in self.routes:
            return await self._others(scope, receive, send)
        with suppress(ClientDisconnect):
            note_outcome(scope, "The client left.")
            if (refusal := await self._answer(scope, receive, send)) is not None:
                await refusal(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        """Returns an error rather than sending it: the exception holds all that was parsed."""
        meter = partial(self._metrics.meter, time.monotonic())
        try:
            with self._images.album() if self._images else nullcontext() as album:
                reply = await self._prepared(scope, receive, album)
                with self._replies.account(scope, reply.held_bytes, reply.known_bytes) as account:
                    if album:
                        if reply.with_images:
                            await until_the_client_leaves(album.decode(reply.with_images), receive)
                        album.drop_files()
                    oversight = Oversight(meter, account, self._preparer.run_slowly)
                    await reply.send(scope, receive, send, account, oversight)
        except ClientDisconnect:
            raise
        except Exception as error:
            return error_response(as_api_error(error), scope)
        return None

    async def _prepared(self, scope: Scope, receive: Receive, album: Album | None) -> Reply:
        if scope["method"] != "POST":
            raise ApiError(f"Method Not Allowed: {scope['method']} {scope['path']}", status=405)
        (kind, prepare), headers = self.routes[scope["path"].rstrip("/")], Headers(scope=scope)

        def work(body: bytearray) -> Reply | None:
            """None if it has images that must be gathered first."""
            if len(body) > _TRIMMED_FROM_BYTES:  # an earlier one may have left its memory in another heap
                return_freed_memory()
            request = decoded(kind, body, self.model.context)
            self.model.check_name(request.model)
            GATHER.set(album.pictures if album else None)  # the context is this work's own
            with suppress(NotGatheredError):
                return prepare(request, headers)
            return None

        async def in_turn(body: bytearray) -> Reply | None:
            preparing = self._preparer.run(partial(work, body), is_small=len(body) <= SMALL_BODY_BYTES)
            return await until_the_client_leaves(preparing, receive)

        async with self._uploads.body(scope, receive, album) as body:
            # A web page may send other types to any address, without asking.
            if not headers.get("content-type", "").partition(";")[0].strip().lower().endswith(_JSON_TYPES):
                raise ApiError(NOT_JSON)
            check_open(self.model.engine)
            if (reply := await in_turn(body)) is not None:
                return reply
            # A slow URL must not keep other bodies out, so this one now counts among the image files.
            assert album is not None
            album.hold(len(body))
            kept = body.copy()
        try:
            await until_the_client_leaves(album.gather(), receive)
            reply = await in_turn(kept)
        finally:
            kept.clear()
        assert reply is not None
        return reply
