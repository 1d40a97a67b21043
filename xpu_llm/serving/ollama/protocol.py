"""The bodies of Ollama's requests. As there, unknown fields and options are ignored."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, field_validator, model_validator

from xpu_llm.frontend.protocol.body import Body, Count, Items, ModelRequest
from xpu_llm.frontend.protocol.messages import ToolCall
from xpu_llm.serving.ollama.durations import idle_seconds

_THINKING_LEVELS = "low", "medium", "high", "max"


class NamingRequest(ModelRequest):
    _given_name: str

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        """`name` is the older spelling."""
        return values | {"model": values.get("model") or values.get("name")}

    @model_validator(mode="after")
    def _has_a_name(self) -> "NamingRequest":
        if not self.model:
            raise ValueError("model is required; /api/tags lists the models")
        self._given_name = self.model
        return self

    @property
    def given_name(self) -> str:
        """With its tag, which the gate takes off `model`."""
        return self._given_name


class RunningRequest(NamingRequest):
    keep_alive: Annotated[float, PlainValidator(idle_seconds, json_schema_input_type=float | str)] | None = (
        None
    )
    cache_salt: str | None = None  # ours

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Then it only loads or unloads its model."""


class Options(Body):
    """Those that change a reply. `num_ctx`, `num_gpu` and the like would change the plan, which is fixed."""

    num_predict: int | None = None
    seed: int | None = None
    stop: Items[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    # Chat refuses these, unless their value does nothing.
    penalize_newline: bool | None = None
    typical_p: float | None = None
    tfs_z: float | None = None
    mirostat: int | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class GeneratingRequest(RunningRequest):
    stream: bool = True
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    options: Options = Options()
    logprobs: bool = False
    top_logprobs: Count = 0

    @field_validator("format", mode="before")
    @classmethod
    def _is_a_format(cls, format: Any) -> Any:
        if not (isinstance(format, dict) or format in ("", "json")):
            raise ValueError('must be "json" or a JSON schema')
        return format

    @field_validator("think", mode="before")
    @classmethod
    def _is_a_level(cls, think: Any) -> Any:
        if not (isinstance(think, bool) or think in _THINKING_LEVELS):
            raise ValueError(f"must be true, false, or one of {', '.join(_THINKING_LEVELS)}")
        return think


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _in_lower_case(cls, role: Any) -> Any:
        return role.lower() if isinstance(role, str) else role


class OllamaChatRequest(GeneratingRequest):
    messages: Items[Message] = Field(default_factory=list)
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None  # ours

    @property
    def is_empty(self) -> bool:
        return not self.messages


class GenerateRequest(GeneratingRequest):
    prompt: str = ""
    system: str = ""
    images: Items[str] = Field(default_factory=list)
    raw: bool = False

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, instead in (
            ("suffix", "write the model's own fill-in-the-middle prompt, and send it with raw"),
            ("template", "send the finished prompt with raw, or start the server with --chat-template"),
            ("context", "send the conversation to /api/chat"),
        ):
            if values.get(name):
                raise ValueError(f"this server does not support {name}; {instead}")
        return super().respelled(values)

    @model_validator(mode="after")
    def _raw_is_all(self) -> "GenerateRequest":
        if self.raw and (self.system or self.images):
            raise ValueError("raw leaves out the template, so there is no place for system or images")
        return self

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)


class EmbedRequest(RunningRequest):
    input: Items[str] = Field(default_factory=list)
    truncate: bool = True
    truncate_prompt_tokens: int | None = None  # ours
    dimensions: Count = 0  # 0: all

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] * bool(given) if isinstance(given, str) else given

    @property
    def is_empty(self) -> bool:
        return not self.input


class OlderEmbedRequest(RunningRequest):
    prompt: str = ""

    @property
    def is_empty(self) -> bool:
        return not self.prompt
