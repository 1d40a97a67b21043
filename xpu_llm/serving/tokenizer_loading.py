"""From a model's files to transformers' tokenizer."""

from functools import partial
from pathlib import Path
from typing import Any

from xpu_llm.serving.gguf_tokenizer import load_tokenizer
from xpu_llm.serving.lean_loading import load_merges_last
from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.source import ModelSource, readable_by_transformers

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def load_pretrained(source: ModelSource, trust_remote_code: bool) -> Any:
    # A folder given as --tokenizer may have a GGUF file beside the tokenizer's own.
    is_own = source.load_format != "gguf" and Path(source.name, "tokenizer.json").expanduser().is_file()
    if not is_own and (gguf := source.gguf_file()) is not None:
        return load_tokenizer(gguf)
    # Without one of these, transformers builds an empty tokenizer and says nothing.
    vocabulary = next(filter(None, map(source.find, _VOCABULARY_FILES)), None)
    if vocabulary is None:
        raise InputError(f"{source.name} has no tokenizer.json. Name a model that has one with --tokenizer.")
    from transformers import AutoTokenizer  # slow, and not needed by a run that is refused

    try:
        with readable_by_transformers(source.name) as location:
            load = partial(
                AutoTokenizer.from_pretrained,
                location,
                revision=source.revision,
                trust_remote_code=trust_remote_code,
            )
            # A model's own code may do anything with the merges.
            tokenizer = load() if trust_remote_code and _has_own_code(source) else load_merges_last(load)
    except Exception as error:  # the library raises whatever its parsers do
        for name in (vocabulary.name, "tokenizer_config.json", "special_tokens_map.json"):
            if name.endswith(".json") and (path := source.find(name)):
                Fields.read(path)  # names a damaged file better than the library does
        raise InputError(f"Cannot load the tokenizer of {source.name}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {source.name} is not supported: it needs a tokenizer.json.")
    return tokenizer


def _has_own_code(source: ModelSource) -> bool:
    config = source.find("tokenizer_config.json")
    return config is not None and "auto_map" in Fields.read(config)
