"""One message of a chat, in the forms that clients send."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from xpu_llm.frontend.protocol.body import Body, Items
from xpu_llm.frontend.protocol.media import LEFT_OUT, TEXT_ONLY

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = ("images", "audio", "videos", "files")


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

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_result, content = values.get("role") in ("tool", "function"), values.get("content")
        thoughts = [text for key in _THINKING_KEYS if isinstance(text := values.pop(key, None), str)][:1]
        added = [{"type": "image"} for key in _MEDIA_KEYS if values.pop(key, None)]
        added += filter(None, [values.pop("refusal", None)])
        if isinstance(content, list) or (added and isinstance(content, str | None)):
            parts = [*(content if isinstance(content, list) else filter(None, [content])), *added]
            thoughts += [_thought(part) for part in parts if _is_thinking(part)]
            values["content"] = [_text(part, is_result) for part in parts if not _is_thinking(part)]
        if function := values.pop("function_call", None):
            values["tool_calls"] = values.get("tool_calls") or [{"function": function}]
        if "tool_name" in values:  # Ollama's
            values.setdefault("name", values.pop("tool_name"))
        return values | {"reasoning_content": "\n\n".join(dict.fromkeys(filter(None, thoughts)))}

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if isinstance(content, list) and None in content:
            raise ValueError(f'{TEXT_ONLY}: each part must be {{"type": "text", "text": "..."}}')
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
    return "".join(_text(one, False) or "" for one in (thought if isinstance(thought, list) else [thought]))


def _text(part: Any, is_result: bool) -> str | None:
    """None if it is no text, and may not be left out."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    if isinstance(text := part.get(_TEXT_KEYS.get(str(part.get("type")), "text")), str):
        return text
    if part.get("type") == "tool_reference":
        return f"The tool {part.get('name') or part.get('tool_name')} is available."
    return LEFT_OUT if is_result else None
