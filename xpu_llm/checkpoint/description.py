"""The model that a source's files describe, and what tells an engine process the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stored_head import Head, stored_head
from xpu_llm.spec.model import ModelSpec

_UNTIED = {"tie_word_embeddings": False}


@dataclass(frozen=True)
class Description:
    model: ModelSpec
    is_final: bool  # or it must be made again once the weights are downloaded


def describe(source: ModelSource) -> Description:
    with source.gguf_headers() as headers:
        if headers is not None:
            return Description(read_model_spec(headers, source.overrides), is_final=False)
    model = read_model_spec(config := source.config_file(), source.overrides)
    if not _may_store_head(source, config, model):
        return Description(model, is_final=True)
    if (head := stored_head(source)) is Head.SEPARATE:
        model = read_model_spec(config, {**source.overrides, **_UNTIED})
    return Description(model, is_final=head is not Head.PROBABLY_TIED)


def overrides_for(source: ModelSource, model: ModelSpec) -> dict[str, Any]:
    """With these, the source's config alone reads as the model that `describe` gave."""
    is_untied = not (model.tied_head or model.head_may_be_embedding)
    return {**source.overrides, **(_UNTIED if is_untied else {})}


def _may_store_head(source: ModelSource, config: Path, model: ModelSpec) -> bool:
    """Our own files may hold one table in two formats, and their config says so truthfully."""
    is_ours = model.stored is not None and model.stored.is_ours
    return model.tied_head and not (is_ours or is_gguf(config) or source.load_format == "dummy")
