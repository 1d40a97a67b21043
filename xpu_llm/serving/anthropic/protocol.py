"""The body of /v1/messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from xpu_llm.serving.body import Body
from xpu_llm.serving.protocol import StopString
from xpu_llm.serving.shared_fields import AgentRequest
from xpu_llm.serving.transcript import TEXT_ONLY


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


class ResultPart(Body):
    """Of any type."""

    type: str
    text: str | None = None
    tool_name: str | None = None  # of a tool that a search has found


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[ResultPart], BeforeValidator(_as_blocks, json_schema_input_type=str | list[ResultPart])
    ] = Field(default_factory=list)
    is_error: bool = False


class HostedBlock(Body):
    """Left in a history that began at Anthropic, and of use only there."""

    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result"]


def _readable(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") in ("image", "document"):
        raise ValueError(TEXT_ONLY)
    return block


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | HostedBlock,
    Field(discriminator="type"),
    BeforeValidator(_readable),
]


class Message(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block])]


class ToolDefinition(Body):
    type: str = "custom"  # any other is defined by Anthropic, and comes without a schema
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None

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


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None


class MessagesRequest(AgentRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    system: Annotated[
        list[TextBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock])
    ] = Field(default_factory=list)
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    stop_sequences: Annotated[list[StopString], Field(max_length=256)] = Field(default_factory=list)
    tools: list[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
