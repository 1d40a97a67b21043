"""What a model's generation_config.json says about requests that leave a setting out."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.gguf.file import read_gguf
from xpu_llm.checkpoint.gguf.vocabulary import generation_config
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.protocol.requests import SamplingFields


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    max_tokens: int | None
    end_tokens: frozenset[int]
    most_tokens: int | None = None  # of a reply, whatever its request asks for


def read_defaults(
    source: ModelSource, instead: Fields | None = None, overrides: dict[str, Any] | None = None
) -> GenerationDefaults:
    """The model's end tokens hold even with settings `instead` of its own."""
    if (gguf := source.gguf_file()) is not None:
        own = model_config = Fields(generation_config(read_gguf(gguf)), str(gguf))
    else:
        model_config, path = source.config(), source.find("generation_config.json")
        own = model_config if path is None else Fields.read(path)
    config = own if instead is None else instead
    given = (instead.values if instead is not None else {}) | (overrides or {})
    if overrides:
        samples = {"do_sample": True} if "temperature" in overrides else {}
        config = Fields(config.values | samples | overrides, f"{config.origin} with its overrides")
    try:
        sampling = SamplingFields.model_validate(config.values).model_dump()
    except ValidationError as error:
        problem = error.errors()[0]
        raise config.invalid(str(problem["loc"][0]), f"valid ({problem['msg']})") from None
    if not config.flag("do_sample", True):
        sampling["temperature"] = 0.0
    max_tokens = config.count("max_new_tokens") if "max_new_tokens" in config else None
    ends = _end_tokens(own, model_config, model_config.section("text_config")) | _end_tokens(config)
    # As in vLLM, an operator's max_new_tokens is a limit, and the model's only a default.
    return GenerationDefaults(sampling, max_tokens, ends, max_tokens if "max_new_tokens" in given else None)


def _end_tokens(*configs: Fields) -> frozenset[int]:
    config = next((config for config in configs if "eos_token_id" in config), configs[0])
    value = config.values.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise config.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(tokens)
