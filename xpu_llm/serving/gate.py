"""The way in for every route that has a body: it is read, prepared on a thread, and answered."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.frontend.errors import ApiError, as_api_error
from xpu_llm.frontend.generation import Oversight, check_open
from xpu_llm.frontend.images.pictures import GATHER
from xpu_llm.frontend.lean_loading import return_freed_memory
from xpu_llm.frontend.protocol.body import ModelRequest
from xpu_llm.serving.decoding import NOT_JSON, decoded
from xpu_llm.serving.http.errors import OLLAMA_PREFIX, error_response
from xpu_llm.serving.http.identity import note_outcome
from xpu_llm.serving.http.uploads import SMALL_BODY_BYTES, Uploads
from xpu_llm.serving.images.intake import Album, Intake, NotGatheredError
from xpu_llm.serving.models import Model, Models, Task
from xpu_llm.serving.preparer import Preparer
from xpu_llm.serving.reply import Reply, until_the_client_leaves

_Request = TypeVar("_Request", bound=ModelRequest)
_Prepare = Callable[[Model, _Request, Headers], Reply]
_TRIMMED_FROM_BYTES = 128 << 10
_JSON_TYPES = ("application/json", "+json")


class Route(NamedTuple):
    kind: type[ModelRequest]
    task: Task
    prepare: _Prepare[Any]


class Gate:
    """Not FastAPI's routing, which would parse every body at once, on the event loop, and keep them all."""

    def __init__(self, others: ASGIApp, models: Models) -> None:
        self.models = models
        self.routes: dict[str, Route] = {}
        self._others = others
        self._uploads = Uploads([model.plan for model in models])
        self._preparer = Preparer()
        images = next((model.served.images for model in models if model.served.images), None)
        self._images = Intake(images.fetcher) if images else None

    def post(
        self, path: str, kind: type[_Request], task: Task = "generate"
    ) -> Callable[[_Prepare[_Request]], None]:
        """Decorates a function that runs on the thread, perhaps several times for one request."""
        return lambda prepare: self.routes.update({path: Route(kind, task, prepare)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/") not in self.routes:
            return await self._others(scope, receive, send)
        with suppress(ClientDisconnect):
            note_outcome(scope, "The client left.")
            if (refusal := await self._answer(scope, receive, send)) is not None:
                await refusal(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        """Returns an error rather than sending it: the exception holds all that was parsed."""
        arrived = time.monotonic()
        try:
            with self._images.album() if self._images else nullcontext() as album:
                model, reply = await self._prepared(scope, receive, album)
                reply.arrived = arrived
                with model.replies.account(scope, reply.held_bytes, reply.known_bytes) as account:
                    if album:
                        if reply.with_images:
                            await until_the_client_leaves(
                                album.decode(reply.with_images, model.tile_room), receive
                            )
                        album.drop_files()
                    oversight = Oversight(
                        partial(model.metrics.meter, arrived), account, self._preparer.run_slowly
                    )
                    await reply.send(scope, receive, send, account, oversight)
        except ClientDisconnect:
            raise
        except Exception as error:
            return error_response(as_api_error(error), scope)
        return None

    async def _prepared(self, scope: Scope, receive: Receive, album: Album | None) -> tuple[Model, Reply]:
        if scope["method"] != "POST":
            raise ApiError(f"Method Not Allowed: {scope['method']} {scope['path']}", status=405)
        (kind, task, prepare), headers = self.routes[scope["path"].rstrip("/")], Headers(scope=scope)
        unnamed = self.models.first_for(task)

        def work(body: bytearray) -> tuple[Model, Reply] | None:
            """None if it has images that must be gathered first."""
            if len(body) > _TRIMMED_FROM_BYTES:  # an earlier one may have left its memory in another heap
                return_freed_memory()
            request, model = decoded(kind, body, self._uploads.context), unnamed
            if request.model:
                request.model = self.models.known_name(request.model)
                (model := self.models.by_name[request.model]).check_task(task)
            if task != "tokenize":
                check_open(model.served.engine)
            GATHER.set(album.pictures if album else None)  # the context is this work's own
            with suppress(NotGatheredError):
                return model, prepare(model, request, headers)
            return None

        async def in_turn(body: bytearray) -> tuple[Model, Reply] | None:
            preparing = self._preparer.run(partial(work, body), is_small=len(body) <= SMALL_BODY_BYTES)
            return await until_the_client_leaves(preparing, receive)

        async with self._uploads.body(scope, receive, album) as body:
            _check_type(scope["path"], headers)
            self.models.check_open()
            if (prepared := await in_turn(body)) is not None:
                return prepared
            # A slow URL must not keep other bodies out, so this one now counts among the image files.
            assert album is not None
            album.hold(len(body))
            kept = body.copy()
        try:
            await until_the_client_leaves(album.gather(), receive)
            prepared = await in_turn(kept)
        finally:
            kept.clear()
        assert prepared is not None
        return prepared


def _check_type(path: str, headers: Headers) -> None:
    """A web page may send other types than JSON to any address, without asking."""
    # Ollama's users call it with a bare `curl -d`. A browser names the page's origin in every POST.
    if path.startswith(OLLAMA_PREFIX) and "origin" not in headers:
        return
    if not headers.get("content-type", "").partition(";")[0].strip().lower().endswith(_JSON_TYPES):
        raise ApiError(NOT_JSON)
