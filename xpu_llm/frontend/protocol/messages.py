"""One message of a chat, in the forms that clients send."""

from typing import Any, Literal

from PIL.Image import Image
from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from xpu_llm.frontend.protocol.body import Body, Items
from xpu_llm.frontend.protocol.media import HELD, data_url, image_url_in, marked

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_UNREAD_KEYS = ("audio", "videos", "files")


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(custom := values.get("custom"), dict):  # it takes free text
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
            values.setdefault("function", function)
        return values


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")  # a template may read name, tool_call_id and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    reasoning_content: str = ""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    held_images: SkipJsonSchema[list[Any]] = Field(default_factory=list, exclude=True)  # Pillow's

    @property
    def is_result(self) -> bool:
        return self.role in ("tool", "function")

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        content, values["held_images"] = values.get("content"), []
        thoughts = [text for key in _THINKING_KEYS if isinstance(text := values.pop(key, None), str)][:1]
        added = _image_parts(values.pop("images", None))
        added += [{"type": key} for key in _UNREAD_KEYS if values.pop(key, None)]
        added += filter(None, [values.pop("refusal", None)])
        if isinstance(content, list) or (added and isinstance(content, str | None)):
            parts = [*(content if isinstance(content, list) else filter(None, [content])), *added]
            thoughts += [_thought(part) for part in parts if _is_thinking(part)]
            values["content"] = [_text_or_mark(part) for part in parts if not _is_thinking(part)]
            values["held_images"] = [image for image in map(_held_image, parts) if image is not None]
        if function := values.pop("function_call", None):
            values["tool_calls"] = values.get("tool_calls") or [{"function": function}]
        if "tool_name" in values:  # Ollama's
            values.setdefault("name", values.pop("tool_name"))
        return values | {"reasoning_content": "\n\n".join(dict.fromkeys(filter(None, thoughts)))}

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return "\n".join(content) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _has_content(self) -> "ChatMessage":
        if "content" not in self.model_fields_set and self.role in ("system", "developer", "user"):
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        message = self.model_dump() | {"role": role}
        for key in ("tool_calls", "reasoning_content"):  # some templates only ask whether the key is there
            if not message[key]:
                del message[key]
        if self.reasoning_content:
            message["reasoning"] = message["thinking"] = self.reasoning_content
        return message


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING_TYPES


def _thought(part: dict[str, Any]) -> str:
    """Mistral's API gives it in parts of its own."""
    thought = next(filter(None, map(part.get, ("thinking", "reasoning", "text"))), "")
    return "".join(_text(one) or "" for one in (thought if isinstance(thought, list) else [thought]))


def _image_parts(images: Any) -> list[Any]:
    """Ollama has a message's images in a list of their own, in base64."""
    each = images if isinstance(images, list) else filter(None, [images])
    return [{"image_url": data_url(image) if isinstance(image, str) else None} for image in each]


def _held_image(part: Any) -> Image | None:
    """As vLLM takes one, or as transformers does."""
    image = part.get("image_pil", part.get("image")) if isinstance(part, dict) else None
    return image if isinstance(image, Image) else None


def _text_or_mark(part: Any) -> str:
    if _held_image(part) is not None:
        return marked(HELD)
    if (text := _text(part)) is not None:
        return text
    return marked((isinstance(part, dict) and image_url_in(part)) or "")


def _text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    if isinstance(text := part.get(_TEXT_KEYS.get(str(part.get("type")), "text")), str):
        return text
    if part.get("type") == "tool_reference":
        return f"The tool {part.get('name') or part.get('tool_name')} is available."
    return None
