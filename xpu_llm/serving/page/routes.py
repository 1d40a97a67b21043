"""The page's files, which need no key, and its data, which does."""

import asyncio
from pathlib import Path

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response

from xpu_llm.serving.gate import Gate
from xpu_llm.serving.http.guards import PAGE_FILES
from xpu_llm.serving.models import Model
from xpu_llm.serving.page.markdown import MarkdownRequest, rendered
from xpu_llm.serving.page.planning import PlanReply, PlanRequest, choices
from xpu_llm.serving.page.status import status
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import JsonReply, Reply

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_routes(app: FastAPI, gate: Gate) -> None:
    _add_files(app)
    planning = asyncio.Lock()

    @app.get("/page/status", include_in_schema=False)
    async def figures() -> Json:
        return await status(gate.models)

    @app.get("/page/choices", include_in_schema=False)
    async def what_can_be_planned() -> Json:
        return choices(gate.models)

    # Like tokenizing, these need no engine.
    @gate.post("/page/markdown", MarkdownRequest, "tokenize")
    def markdown(model: Model, request: MarkdownRequest, headers: Headers) -> Reply:
        value = rendered(request)
        return JsonReply(value, sum(map(len, value.values())))

    @gate.post("/page/plan", PlanRequest, "tokenize")
    def plan(model: Model, request: PlanRequest, headers: Headers) -> Reply:
        return PlanReply(gate.models, request, planning)


def _add_files(app: FastAPI) -> None:
    paths = Path(__file__).with_name("static").iterdir()
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in paths if path.suffix in _TYPES}

    @app.get(PAGE_FILES + "{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, kind = files[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return await file("index.html")
