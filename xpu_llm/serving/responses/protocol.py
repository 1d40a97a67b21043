"""The body of /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    field_validator,
    model_validator,
)

from xpu_llm.frontend.protocol.body import Body, Items
from xpu_llm.serving.shared_fields import AgentRequest

NAMED_TOOL_TYPES = ("function", "custom", "namespace")  # which the client runs
_STATELESS = "this server stores nothing: send the whole history as input, and wait for the reply"


class Part(Body):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None

    @property
    def words(self) -> str | None:
        return self.refusal if self.text is None else self.text


def _as_parts(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


Parts = Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


class Tool(Body):
    """Of any type. Those that OpenAI would run itself have no name."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _is_named(self) -> "Tool":
        if self.type in NAMED_TOOL_TYPES and not self.name:
            raise ValueError(f"a {self.type} tool needs a name, beside its type")
        return self


class ToolOrNamespace(Tool):
    tools: Items[Tool] | None = None


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""  # of a function
    input: str = ""  # of a custom tool


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts


class ToolsItem(Body):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Items[ToolOrNamespace]


class OtherItem(Body):
    """The call or the output of a tool that OpenAI defines, such as its shell, or a note of its own."""

    model_config = ConfigDict(extra="allow")

    type: str
    call_id: str | None = None


_KINDS = {
    **{kind: kind for kind in ("message", "reasoning")},
    **dict.fromkeys(("function_call", "custom_tool_call"), "call"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "tools"),
}


def _typed(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") in ("item_reference", "compaction") or (item and item.keys() <= {"id"}):
        raise ValueError(_STATELESS)
    return item | {"type": item.get("type") or "message"}


def _kind(item: Any) -> str:
    return _KINDS.get(str(item.get("type") if isinstance(item, dict) else getattr(item, "type", "")), "other")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("call")]
    | Annotated[ResultItem, Tag("output")]
    | Annotated[ToolsItem, Tag("tools")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(_kind),
    BeforeValidator(_typed),
]


class ToolName(Body):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(ToolName):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolName] | None = None


class TextFormat(Body):
    model_config = ConfigDict(extra="allow")  # chat reads the schema, wherever in here it is

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(Body):
    format: TextFormat = TextFormat()
    verbosity: str | None = None


class ReasoningSettings(Body):
    effort: str | None = None


class ResponsesRequest(AgentRequest):
    input: Items[Item]
    instructions: str | None = None
    max_output_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    tools: Items[ToolOrNamespace] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    metadata: dict[str, Any] = Field(default_factory=dict)

    # Declared only to be refused by name: ignoring one would give a wrong reply silently.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None
    include: Any = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _as_items(cls, input: Any) -> Any:
        return [{"role": "user", "content": input}] if isinstance(input, str) else input

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["auto", "none", "required"] | ToolChoice
    )
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _needs_no_state(cls, value: Any) -> None:
        if value:
            raise ValueError(_STATELESS)

    @field_validator("top_logprobs", "include")
    @classmethod
    def _needs_no_logprobs(cls, value: Any) -> None:
        if "message.output_text.logprobs" in value if isinstance(value, list) else value:
            raise ValueError("log-probabilities are given only by /v1/chat/completions and /v1/completions")
