"""The route of the Responses API."""

from fastapi import FastAPI, Request
from starlette.responses import Response

from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.generation import Generation
from xpu_llm.serving.reply import Reply
from xpu_llm.serving.responses.events import ResponseEvents
from xpu_llm.serving.responses.protocol import ResponsesRequest
from xpu_llm.serving.responses.rendering import RefusalRenderer, ResponsesRenderer
from xpu_llm.serving.responses.tools import Toolbox
from xpu_llm.serving.responses.translation import chat_request, echoed_settings


def add_routes(app: FastAPI, gate: Gate) -> None:
    @app.post("/v1/responses")
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        toolbox = Toolbox(request)
        chat = chat_request(request, toolbox)
        events = ResponseEvents(
            request.model or gate.model.names[0], echoed_settings(request), toolbox.callees
        )
        try:
            generation = await gate.chat(chat, cut_to_fit=True)
        except ApiError as error:
            # Codex, which sends this header, recognises a full context only in a failed stream.
            if error.code != "context_length_exceeded" or not (
                request.stream and "originator" in http.headers
            ):
                raise
            return Reply(RefusalRenderer(Generation(gate.model.engine, [], 1), events, error), stream=True)
        return Reply(ResponsesRenderer(generation, events), request.stream)
