"""The body of /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from xpu_llm.serving.body import Body
from xpu_llm.serving.shared_fields import AgentRequest
from xpu_llm.serving.transcript import TEXT_ONLY

NAMED_TOOL_TYPES = ("function", "custom", "namespace")  # which the client runs
_STATELESS = "this server stores nothing: send the whole history as input, and wait for the reply"


class Part(Body):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None

    @property
    def words(self) -> str | None:
        return self.refusal if self.text is None else self.text


def _as_parts(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


Parts = Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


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
    tools: list[Tool] | None = None


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    @field_validator("content")
    @classmethod
    def _is_text(cls, parts: list[Part]) -> list[Part]:
        if any(part.words is None for part in parts):
            raise ValueError(TEXT_ONLY)
        return parts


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
    call_id: str
    output: Parts


class ToolsItem(Body):
    type: Literal["additional_tools"]
    tools: list[ToolOrNamespace]


class HostedCallItem(Body):
    """Left in a history that began at OpenAI. The message that follows it tells its outcome."""

    type: Literal["web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"]


def _typed(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError(_STATELESS)
    return item | {"type": item.get("type") or "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem | HostedCallItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class ToolName(Body):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(ToolName):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(Body):
    format: TextFormat = TextFormat()


class ReasoningSettings(Body):
    effort: str | None = None


class ResponsesRequest(AgentRequest):
    input: list[Item]
    instructions: str | None = None
    max_output_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    tools: list[ToolOrNamespace] = Field(default_factory=list)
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

    @field_validator("top_logprobs")
    @classmethod
    def _needs_no_logprobs(cls, value: Any) -> None:
        if value:
            raise ValueError("log-probabilities are given only by /v1/chat/completions and /v1/completions")
