"""How replies are sampled. The server's request fields check the values."""

from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.protocol.requests import CompletionRequest

_Request = TypeVar("_Request", bound=BaseModel)


@dataclass
class StructuredOutputsParams:
    """Exactly one of them."""

    json: dict[str, Any] | str | None = None  # a schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in GBNF or Lark
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if sum(value is not None and value is not False for value in vars(self).values()) != 1:
            raise InputError(f"StructuredOutputsParams takes exactly one of {', '.join(vars(self))}.")


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's fields and defaults. `max_tokens=None` allows all that the context has room for."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    top_n_sigma: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    min_tokens: int = 0
    logit_bias: dict[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        request_for(self)


def request_for(params: SamplingParams, model: str | None = None) -> CompletionRequest:
    """With a blank prompt. It scores as many top logprobs as either field asks for."""
    counts = {name: getattr(params, name) for name in ("logprobs", "prompt_logprobs")}
    for name, count in counts.items():
        validated(CompletionRequest, {"prompt": "", "logprobs": count}, {"logprobs": name})
    most = max((count for count in counts.values() if count is not None), default=None)
    fields = asdict(params) | {"model": model, "prompt": "", "logprobs": most, "prompt_logprobs": None}
    return validated(CompletionRequest, fields)


def validated(kind: type[_Request], values: dict[str, Any], names: dict[str, str] | None = None) -> _Request:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        if not place:  # about several fields together
            raise InputError(f"{problem['msg'].removeprefix('Value error, ')}.") from None
        raise InputError(
            f"{(names or {}).get(place, place)}: {problem['msg']}, not {problem['input']!r:.80}."
        ) from None
