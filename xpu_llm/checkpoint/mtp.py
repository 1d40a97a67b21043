"""Finds a model's MTP head, in its own files or in others, without torch and without downloading weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.file_names import SHARD_INDEX_FILE
from xpu_llm.checkpoint.gguf.file import is_gguf, read_gguf
from xpu_llm.checkpoint.gguf.mtp import ASSISTANT as GGUF_ASSISTANT
from xpu_llm.checkpoint.gguf.mtp import read_gguf_mtp
from xpu_llm.checkpoint.model_config import float_model_spec, quantization_config, read_config
from xpu_llm.checkpoint.quantized.config import read_quantization
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stored_head import read_header
from xpu_llm.checkpoint.stored_layout import layer_with_schemes
from xpu_llm.layers.layer import Layer
from xpu_llm.quant.schemes import Scheme
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import PREFIXES, Prefix, home_of, modules_of
from xpu_llm.spec.mtp import assistant_layers, own_layers

_ASSISTANT = "gemma4_assistant"
_PLAIN_ENDINGS = ("weight", "bias")


@dataclass(frozen=True)
class FoundMtp:
    layers: tuple[Layer, ...]
    filenames: tuple[str, ...] | None  # of safetensors that hold it; None: there are no weights to look at
    packed: tuple[str, ...] = ()  # its modules that are quantized


def is_assistant(source: ModelSource) -> bool:
    """Gemma 4's drafter, which is no model by itself."""
    with source.gguf_headers() as headers:
        if is_gguf(path := headers or source.config_file()):
            return read_gguf(path).settings.values.get("general.architecture") == GGUF_ASSISTANT
    return source.config().values.get("model_type") == _ASSISTANT


def find_mtp(source: ModelSource, model: ModelSpec) -> FoundMtp | None:
    with source.gguf_headers() as headers:
        if is_gguf(path := headers or source.config_file()):
            layers = read_mtp_layers(model, path, {}, ())
            return FoundMtp(layers, ()) if layers else None
    if not (layers := read_mtp_layers(model, path, source.overrides, ())):
        return None
    if source.load_format == "dummy" or not source.weight_names():
        return FoundMtp(layers, None)
    whole, first = replace(model, mtp_layers=layers), len(model.layers)
    homes = {home_of(whole, first, part, prefix) for prefix in PREFIXES for part in ("mtp_input", "query")}
    files = tensor_files(source, tuple(homes))
    inputs = tuple(home + modules_of(model.family)["mtp_input"] for home in homes)
    if not any(name.startswith(inputs) for name in files):
        return None
    # Quantizers mostly leave a head in floats, and often without saying so in the config.
    modules = (name.rpartition(".") for name in files)
    packed = sorted(
        {module.removesuffix(".weight") for module, _, end in modules if end not in _PLAIN_ENDINGS}
    )
    layers = read_mtp_layers(model, path, source.overrides, packed)
    return FoundMtp(layers, tuple(sorted(set(files.values()))), tuple(packed))


def read_mtp_layers(
    model: ModelSpec, config_path: Path, overrides: Mapping[str, Any], packed: Collection[str]
) -> tuple[Layer, ...]:
    """As that config.json or GGUF file describes them. There may be none."""
    if is_gguf(config_path):
        return read_gguf_mtp(config_path, model)[0]
    config = read_config(config_path, overrides)
    if config.values.get("model_type") == _ASSISTANT:
        text = config.section("text_config").values | {"model_type": "gemma4_text", "num_kv_shared_layers": 0}
        assistant = float_model_spec(Fields(text, config.origin))
        layers = assistant_layers(assistant, config.count("backbone_hidden_size"), model)
    else:
        layers = own_layers(float_model_spec(config), model)
    if not (packed and (described := quantization_config(config)).values):
        return layers
    quantization, whole = read_quantization(described), replace(model, mtp_layers=layers)

    def scheme_of(layer: int | None, part: str) -> Scheme | None:
        assert layer is not None
        module = home_of(whole, layer, part, Prefix()) + modules_of(model.family)[part].format(0)
        return quantization.scheme_of(module) if module in packed else None

    numbered = enumerate(layers, len(model.layers))
    return tuple(layer_with_schemes(layer, index, model.hidden_size, scheme_of) for index, layer in numbered)


def tensor_files(source: ModelSource, homes: tuple[str, ...]) -> dict[str, str]:
    """By name. An index may list a file beside model.safetensors, or tensors that were dropped since."""
    index = source.find(SHARD_INDEX_FILE)
    listed = Fields.read(index).section("weight_map").values if index else {}
    listed = {name: str(filename) for name, filename in listed.items() if name.startswith(homes)}
    filenames = set(listed.values()) if index else source.weight_names()
    if listed and not all(map(source.is_here, filenames)):
        return listed
    headers = {filename: read_header(source, filename)[0] for filename in filenames}
    return {name: filename for filename, names in headers.items() for name in names if name.startswith(homes)}
