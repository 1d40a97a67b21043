"""An MTP head in a GGUF file: after the model's layers, in a file of its own, or as Gemma 4's drafter."""

from dataclasses import replace
from pathlib import Path

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.gguf.architectures import shape_config
from xpu_llm.checkpoint.gguf.file import GgufFile, read_gguf
from xpu_llm.checkpoint.gguf.layout import Places, mtp_places
from xpu_llm.checkpoint.model_config import MTP_KEYS, float_model_spec
from xpu_llm.checkpoint.stored_layout import layer_with_schemes
from xpu_llm.layers.layer import Layer
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.mtp import assistant_layers, own_layers

ASSISTANT = "gemma4-assistant"
_ASSISTANTS_OWN = ("nextn_predict_layers", "embedding_length_out", "attention.shared_kv_layers")
# The same names as in a head that follows the model's layers.
_ASSISTANT_TENSORS = {
    "nextn.pre_projection": "blk.0.nextn.eh_proj",
    "nextn.post_projection": "blk.{}.nextn.post_projection",
    "output_norm": "blk.{}.nextn.shared_head_norm",
    "token_embd": "blk.{}.nextn.shared_head_head",
}


def read_gguf_mtp(path: Path, model: ModelSpec) -> tuple[tuple[Layer, ...], Places]:
    """Both are empty if the file holds none."""
    file, first_block = read_gguf(path), len(model.layers)
    if file.settings.values.get("general.architecture") == ASSISTANT:
        width, file, first_block = (
            file.settings.count(f"{ASSISTANT}.embedding_length_out"),
            _as_gemma(file),
            0,
        )
        layers = assistant_layers(float_model_spec(Fields(shape_config(file), str(path))), width, model)
    elif f"blk.{first_block}.nextn.eh_proj.weight" in file:
        layers = own_layers(float_model_spec(Fields(shape_config(file) | {MTP_KEYS[0]: 1}, str(path))), model)
    else:
        return (), {}
    places = mtp_places(file, replace(model, mtp_layers=layers), first_block)
    return tuple(
        layer_with_schemes(layer, index, model.hidden_size, lambda at, part: places[at, part].scheme)
        for index, layer in enumerate(layers, len(model.layers))
    ), places


def _as_gemma(file: GgufFile) -> GgufFile:
    values = {
        key.replace(f"{ASSISTANT}.", "gemma4."): value
        for key, value in file.settings.values.items()
        if key.removeprefix(f"{ASSISTANT}.") not in _ASSISTANTS_OWN
    }
    last = file.settings.count(f"{ASSISTANT}.block_count") - 1
    renamed = {
        f"{name.format(last)}.weight": file.tensor(f"{own}.weight")
        for own, name in _ASSISTANT_TENSORS.items()
    }
    settings = Fields(values | {"general.architecture": "gemma4"}, file.settings.origin)
    return replace(file, settings=settings, tensors=file.tensors | renamed)
