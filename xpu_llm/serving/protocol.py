"""The bodies of the two OpenAI requests."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt, field_validator, model_validator

from xpu_llm.serving.body import Body, Count
from xpu_llm.serving.conversation import Conversation
from xpu_llm.serving.output_format import OutputFormat
from xpu_llm.spec.run import MAX_ALTERNATIVES, MAX_BIASES

MAX_CHOICES = 256  # prompts times n

Alternatives = Annotated[StrictInt, Field(ge=0, le=MAX_ALTERNATIVES)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=1024)]


class SamplingFields(Body):
    """Those that a model's generation_config.json may give defaults for."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(SamplingFields, OutputFormat):
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MAX_BIASES)] = {}
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[StrictInt, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=256)] = []
    stop_token_ids: Annotated[list[Count], Field(max_length=256)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Ignoring these would return something other than what was asked for, without a word.
    _UNSUPPORTED: ClassVar[tuple[str, ...]] = ("suffix", "use_beam_search")

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, values: Any) -> Any:
        if isinstance(values, dict):
            asked = [name for name in cls._UNSUPPORTED if values.get(name)]
            if values.get("best_of") not in (None, 1, values.get("n")):
                asked.append("best_of")
            if values.get("tool_choice") != "none":
                asked += [n for n in ("tools", "functions") if values.get(n) and n not in cls.model_fields]
            if asked:
                raise ValueError(f"this server does not support {', '.join(asked)}")
        return values


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | list[int]], Field(max_length=MAX_CHOICES)]
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @field_validator(
        "prompt", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]]
    )
    @classmethod
    def _prompts(cls, prompt: Any) -> list[str | list[int]]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (
                isinstance(value, list) and all(type(id) is int for id in value)
            )

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    parallel_tool_calls: bool = True

    _UNSUPPORTED = (*GenerationRequest._UNSUPPORTED, "echo")

    @model_validator(mode="after")
    def _logprobs_agree(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
