"""The bodies of the two OpenAI requests."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, StrictInt, create_model, field_validator, model_validator

from xpu_llm.base.run import MAX_BIASES, MAX_LOGPROBS
from xpu_llm.base.sampling import SAMPLING_FIELDS
from xpu_llm.frontend.protocol.body import Body, Count, Items, ModelRequest, give
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.protocol.foreign_fields import refuse_unsupported, under_our_names
from xpu_llm.frontend.protocol.output_format import OutputFormat

MAX_CHOICES = 256  # prompts times n

TopLogprobs = Annotated[StrictInt, Field(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(max_length=1024)]


# Those that a model's generation_config.json may give defaults for.
if TYPE_CHECKING:

    class SamplingFields(Body): ...
else:
    _fields = {
        n: (type(f.default), Field(f.default, ge=f.low, le=f.high)) for n, f in SAMPLING_FIELDS.items()
    }
    SamplingFields = create_model("SamplingFields", __base__=Body, **_fields)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(SamplingFields, OutputFormat, ModelRequest):
    max_tokens: Count | None = None
    min_tokens: Count = 0
    repeat_last_n: Annotated[StrictInt, Field(ge=-1, lt=1 << 31)] = -1
    logit_bias: dict[int, Bias] = {}
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[StrictInt, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[Items[StopString], Field(max_length=256)] = []
    stop_token_ids: Annotated[Items[Count], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().respelled(under_our_names(values))
        refuse_unsupported(values, cls.model_fields)
        return values

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few(cls, biases: Any) -> Any:
        """Before its entries are checked, since each wrong one makes an error."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"may have at most {MAX_BIASES} entries")
        return biases


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | list[int]], Field(max_length=MAX_CHOICES)]
    echo: bool = False
    logprobs: TopLogprobs | None = None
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
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: Annotated[StrictInt, Field(ge=-1)] = -1  # -1: any number

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        budgets = {name: values.get(name) for name in ("thinking_budget_tokens", "reasoning_budget_tokens")}
        if isinstance(thinking := values.get("thinking"), dict):  # Anthropic's
            budgets["thinking.budget_tokens"] = thinking.get("budget_tokens")
        for name, budget in budgets.items():
            give(values, "thinking_token_budget", budget, name)
        return super().respelled(values)

    @model_validator(mode="after")
    def _logprobs_agree(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
