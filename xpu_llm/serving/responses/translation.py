"""From a Responses request to a chat request, and to the settings that its reply repeats."""

from typing import Any

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.media import LEFT_OUT, TEXT_ONLY, Media, image_url_in, marked
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.serving.responses.protocol import (
    NAMED_TOOL_TYPES,
    CallItem,
    MessageItem,
    OtherItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
    ResultItem,
    ToolsItem,
)
from xpu_llm.serving.responses.tools import Toolbox, as_arguments, function_name
from xpu_llm.serving.transcript import Transcript, as_text, readable

Json = dict[str, Any]


def chat_request(request: ResponsesRequest, toolbox: Toolbox, media: Media = TEXT_ONLY) -> ChatRequest:
    format = request.text.format.model_dump(exclude_unset=True, by_alias=True)
    fields = {
        "messages": _messages(request, media),
        "max_tokens": request.max_output_tokens,
        "parallel_tool_calls": request.parallel_tool_calls,
        "response_format": format or None,
        "reasoning_effort": request.reasoning.effort,
        "verbosity": request.text.verbosity,
    }
    return request.as_chat(toolbox.chat_fields(request.tool_choice) | fields)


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


def _messages(request: ResponsesRequest, media: Media) -> list[Json]:
    transcript = Transcript()
    transcript.say("system", request.instructions or "")
    for at, item in enumerate(request.input):
        match item:
            case MessageItem():
                if any(_words(part, media) is None for part in item.content):
                    param = f"input.{at}.message.content"
                    raise ApiError(f"{param}: {media.refusal}.", param=param)
                transcript.say(item.role, _text(item.content, media))
            case ReasoningItem():
                transcript.think(_text(item.content or item.summary, TEXT_ONLY))
            case CallItem():
                arguments = item.arguments if item.type == "function_call" else as_arguments(item.input)
                transcript.call(item.call_id, function_name(item.name, item.namespace), arguments)
            case ResultItem():
                transcript.result(item.call_id, _text(item.output, media))
            case ToolsItem() if item.call_id:
                transcript.result(item.call_id, f"Found: {', '.join(str(tool.name) for tool in item.tools)}")
            case OtherItem():
                _add_other(item, transcript, media)
    if not (messages := transcript.messages()):
        raise ApiError("input: there is no message.", param="input")
    return messages


def _text(parts: list[Part], media: Media) -> str:
    return "\n".join(LEFT_OUT if (words := _words(part, media)) is None else words for part in parts)


def _words(part: Part, media: Media) -> str | None:
    return _image(part.model_dump(), media) if part.words is None else part.words


def _image(part: object, media: Media) -> str | None:
    """Its mark, if it is one that the model can see."""
    url = image_url_in(part) if media.sees_images and isinstance(part, dict) else None
    return url and marked(url)


def _add_other(item: OtherItem, transcript: Transcript, media: Media) -> None:
    """A call that the client has run is a call. What OpenAI has run itself, the model is told as text."""
    fields = item.model_dump()
    if item.type == "image_generation_call" and fields.get("result"):
        fields["result"] = LEFT_OUT
    rest = readable(fields)
    if item.type.endswith("_output"):
        screenshot = _image(fields.get("output"), media)
        transcript.result(item.call_id or str(fields.get("id", "")), screenshot or as_text(rest))
    elif item.call_id:
        transcript.call(item.call_id, item.type.removesuffix("_call"), as_text(rest))
    elif rest:
        transcript.say(
            "assistant" if item.type.endswith("_call") else "system", f"[{item.type}] {as_text(rest)}"
        )
