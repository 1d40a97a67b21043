"""The fields of a request that make a chat's prompt."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from xpu_llm.serving.body import Body
from xpu_llm.serving.parsing.tools import Tool

MAX_TOOLS = 512


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")  # a template may read name, tool_call_id and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    tool_calls: list[ToolCall] = []

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (
                isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
            ):
                raise ValueError(
                    "this server reads text only, and no images, audio or files: "
                    'each part must be {"type": "text", "text": "..."}'
                )
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> "ChatMessage":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump() | {"role": "system" if self.role == "developer" else self.role}
        if not self.tool_calls:  # some templates only ask whether the key is there
            del message["tool_calls"]
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        return message


class FunctionName(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = {}


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class Conversation(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unused_tools(cls, values: Any) -> Any:
        unused = isinstance(values, dict) and values.get("tool_choice") == "none"
        return values | {"tools": []} if unused else values

    @model_validator(mode="after")
    def _can_be_chosen(self) -> "Conversation":
        if self.forces_call and not self.callable_tools:
            wanted = "a tool" if isinstance(self.tool_choice, str) else repr(self.tool_choice.function.name)
            raise ValueError(f"tool_choice asks for {wanted}, but tools has none such")
        return self

    @property
    def offered_tools(self) -> list[Tool]:
        functions = (tool.function for tool in self.tools)
        return [Tool(function.name, function.description, function.parameters) for function in functions]

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        return [
            tool
            for tool in self.offered_tools
            if isinstance(choice, str) or tool.name == choice.function.name
        ]

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")
