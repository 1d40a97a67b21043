"""The route of the Responses API."""

from starlette.datastructures import Headers

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.models import Model
from xpu_llm.serving.reply import GeneratedReply, Reply
from xpu_llm.serving.responses.events import ResponseEvents
from xpu_llm.serving.responses.protocol import ResponsesRequest
from xpu_llm.serving.responses.rendering import RefusalRenderer, ResponsesRenderer
from xpu_llm.serving.responses.tools import Toolbox
from xpu_llm.serving.responses.translation import chat_request, echoed_settings


def add_routes(gate: Gate) -> None:
    @gate.post("/v1/responses", ResponsesRequest)
    def responses(model: Model, request: ResponsesRequest, headers: Headers) -> Reply:
        served, toolbox = model.served, Toolbox(request)
        chat = chat_request(request, toolbox, served.media)
        events = ResponseEvents(request.model or served.names[0], echoed_settings(request), toolbox.callees)
        try:
            return GeneratedReply(ResponsesRenderer(served.chat(chat), events), request.stream)
        except ApiError as error:
            # Codex, which sends this header, recognises a full context only in a failed stream.
            if error.code != "context_length_exceeded" or not (request.stream and "originator" in headers):
                raise
            refusal = RefusalRenderer(Generation(served.engine, [], 1), events, error.with_traceback(None))
            return GeneratedReply(refusal, stream=True)
