"""The routes of the Messages API."""

from starlette.datastructures import Headers

from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.serving.anthropic.protocol import MessagesRequest
from xpu_llm.serving.anthropic.rendering import PATH, MessagesRenderer
from xpu_llm.serving.anthropic.translation import chat_request
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.models import Model
from xpu_llm.serving.reply import GeneratedReply, JsonReply, Reply


def add_routes(gate: Gate) -> None:
    @gate.post(PATH, MessagesRequest)
    def messages(model: Model, request: MessagesRequest, headers: Headers) -> Reply:
        generation = model.served.chat(_as_chat(model.served, request))
        name = request.model or model.served.names[0]
        return GeneratedReply(MessagesRenderer(generation, name, request.max_tokens), request.stream)

    @gate.post(f"{PATH}/count_tokens", MessagesRequest)
    def count_tokens(model: Model, request: MessagesRequest, headers: Headers) -> Reply:
        return JsonReply({"input_tokens": len(model.served.chat_tokens(_as_chat(model.served, request)))})


def _as_chat(served: ServedModel, request: MessagesRequest) -> ChatRequest:
    return chat_request(request, served.style.template.default_variables, served.media)
