"""The body of /v1/messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, StrictInt, Tag, model_validator

from xpu_llm.frontend.protocol.body import Body, Items
from xpu_llm.frontend.protocol.requests import StopString
from xpu_llm.serving.shared_fields import AgentRequest


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Body):
    type: Literal["text"] = "text"
    text: str


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class Part(Body):
    """Of any type: a part of a tool's result, a document, a search result, or one of Anthropic's own."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None


Parts = Annotated[Items[Part], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Part])]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts = Field(default_factory=list)
    is_error: bool = False


def _kind(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
    return kind if kind in ("text", "thinking", "tool_use", "tool_result") else "other"


Block = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[Part, Tag("other")],
    Discriminator(_kind),
]


class Message(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block])]


class ToolDefinition(Body):
    type: str = "custom"  # any other is defined by Anthropic, and comes without a schema
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "ToolDefinition":
        if self.type == "custom" and (not self.name or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        return self


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str = "disabled"
    budget_tokens: Annotated[StrictInt, Field(ge=0)] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(AgentRequest):
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Annotated[
        Items[TextBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock])
    ] = Field(default_factory=list)
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    stop_sequences: Annotated[Items[StopString], Field(max_length=256)] = Field(default_factory=list)
    tools: Items[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
