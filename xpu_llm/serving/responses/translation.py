"""From a Responses request to a chat request, and to the settings that its reply repeats."""

from typing import Any

from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.protocol import ChatRequest
from xpu_llm.serving.responses.protocol import (
    NAMED_TOOL_TYPES,
    CallItem,
    MessageItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
    ResultItem,
    TextFormat,
)
from xpu_llm.serving.responses.tools import Toolbox, as_arguments, function_name
from xpu_llm.serving.transcript import LEFT_OUT, Transcript

Json = dict[str, Any]


def chat_request(request: ResponsesRequest, toolbox: Toolbox) -> ChatRequest:
    fields = {
        "messages": _messages(request),
        "max_tokens": request.max_output_tokens,
        "parallel_tool_calls": request.parallel_tool_calls,
        "response_format": _response_format(request.text.format),
        "reasoning_effort": request.reasoning.effort,
    }
    return ChatRequest.model_validate(
        request.chat_fields() | toolbox.chat_fields(request.tool_choice) | fields
    )


def echoed_settings(request: ResponsesRequest) -> Json:
    plain = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")
    settings = request.model_dump(
        include={"reasoning", "text", "tools", "tool_choice"}, exclude_none=True, by_alias=True
    )
    if request.tool_choice.type in ("auto", "none", "required"):
        settings["tool_choice"] = request.tool_choice.type
    settings["tools"] = [tool for tool in settings["tools"] if tool["type"] in NAMED_TOOL_TYPES]
    # Where a sampling setting is not given, the model's own default stands, and not this field's.
    given = {name: getattr(request, name) for name in plain if name in request.model_fields_set}
    return dict.fromkeys(plain) | {"metadata": {}, "parallel_tool_calls": True} | given | settings


def _messages(request: ResponsesRequest) -> list[Json]:
    transcript = Transcript()
    transcript.say("system", request.instructions or "")
    for item in request.input:
        match item:
            case MessageItem():
                transcript.say(item.role, _text(item.content))
            case ReasoningItem():
                transcript.think(_text(item.content or item.summary))
            case CallItem():
                arguments = item.arguments if item.type == "function_call" else as_arguments(item.input)
                transcript.call(item.call_id, function_name(item.name, item.namespace), arguments)
            case ResultItem():
                transcript.result(item.call_id, _text(item.output))
    if not (messages := transcript.messages()):
        raise ApiError("input: there is no message.", param="input")
    return messages


def _text(parts: list[Part]) -> str:
    return "\n".join(LEFT_OUT if part.words is None else part.words for part in parts)


def _response_format(format: TextFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    if format.json_schema is None:
        raise ApiError("text.format: json_schema needs a schema.", param="text.format.schema")
    return {"type": "json_schema", "json_schema": {"schema": format.json_schema}}
