"""What a GGUF file says in place of config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.gguf.architectures import shape_config
from xpu_llm.checkpoint.gguf.file import GgufFile, read_gguf
from xpu_llm.checkpoint.gguf.layout import Places, find_places
from xpu_llm.checkpoint.model_config import float_model_spec
from xpu_llm.checkpoint.stored_layout import with_schemes
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec

_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "pad": "padding"}


def gguf_config(path: Path) -> dict[str, Any]:
    """The config.json of the float model that the file was made from."""
    return _read(read_gguf(path))[0]


def read_gguf_spec(path: Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    """A file of floats is a float model, whose `stored` is None."""
    model, places = read_gguf_layout(path, overrides)
    if not any(place.tensor.type.scheme for place in places.values()):
        return model
    return with_schemes(model, "gguf", lambda layer, part: places[layer, part].scheme)


def read_gguf_layout(path: Path, overrides: Mapping[str, Any] | None = None) -> tuple[ModelSpec, Places]:
    """The model as if it were in floats, and where its weights lie."""
    config, places = _read(file := read_gguf(path))
    model = float_model_spec(Fields(config, str(path)).overridden(overrides or {}))
    return model, find_places(file, model) if overrides else places


def _read(file: GgufFile) -> tuple[dict[str, Any], Places]:
    config = shape_config(file)
    model = float_model_spec(Fields(config, str(file.path)))
    places = find_places(file, model)
    config["architectures"] = [f"{FAMILIES[model.family].architecture}ForCausalLM"]
    config["dtype"] = _dtype(model, places)
    for name, key in _TOKEN_KEYS.items():
        token = file.settings.values.get(f"tokenizer.ggml.{key}_token_id")
        config[f"{name}_token_id"] = token if token in range(model.vocab_size) else None
    return config, places


def _dtype(model: ModelSpec, places: Places) -> str:
    """It is the KV cache's too, so the few small matrices that every file keeps in F32 do not count."""
    types = {p.tensor.type.name for p in places.values() if p.weight.format and not p.weight.stays_float}
    if types == {"F32"}:
        return "float32"
    return "bfloat16" if "BF16" in types or FAMILIES[model.family].overflows_float16 else "float16"
