"""mmproj files from checkpoints, named by the gguf package and laid out as llama.cpp's converter does."""

import json
import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.support.gguf_files import Type, write_file

_PROJECTORS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    "qwen2_5_vl": "qwen2.5vl_merger",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3vl_merger"),
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "mistral3": "pixtral",
}
# What the converter renames before it looks a name up.
_RENAMED = {
    r"^model\.visual\.": "visual.",
    r"^visual\.merger\.norm": "visual.merger.ln_q",
    r"^visual\.merger\.linear_fc1": "visual.merger.mlp.0",
    r"^visual\.merger\.linear_fc2": "visual.merger.mlp.2",
    r"^vision_tower\.(?=embeddings|encoder|post_)": "vision_tower.vision_model.",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"\.linear\.weight": ".weight",
    "_weight$": ".weight",
    "_table$": "_table.weight",
}
_SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
_STAY_FLOATS = "patch_embd|position_embd|patch_merger|input_projection"


def write_mmproj(folder, path, kind=Type.F32, edit=None):
    """`edit` may change the settings and the tensors before they are written."""
    config = transformers.AutoConfig.from_pretrained(folder)
    settings = _settings(config, json.loads((folder / "preprocessor_config.json").read_text()))
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search("visual|vision|projector|connector", name):
            tensors |= _laid_out(names, config, name, tensor.float())
    if edit is not None:
        edit(settings, tensors)

    def stored(name, values):
        is_whole = values.ndim == 2 and values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        own = kind if is_whole and not re.search(_STAY_FLOATS, name) else Type.F32
        return gguf.quantize(values, own), own

    return write_file(
        path, "clip", settings, {n: stored(n, t.contiguous().numpy()) for n, t in tensors.items()}
    )


def _settings(config, processor):
    tower, projector = config.vision_config, _PROJECTORS[config.model_type]
    vision = {
        "patch_size": tower.patch_size,
        "image_size": getattr(tower, "image_size", 224),
        "embedding_length": tower.hidden_size,
        "block_count": tower.num_hidden_layers,
        "attention.head_count": tower.num_attention_heads,
        "attention.layer_norm_epsilon": 1e-5 if projector == "pixtral" else 1e-6,
        **{key: processor[key] for key in ("image_mean", "image_std")},
    }
    match projector:
        case "idefics3":
            vision["projector.scale_factor"] = config.scale_factor
        case "gemma3":
            side = tower.image_size // tower.patch_size
            vision["projector.scale_factor"] = side // round(config.mm_tokens_per_image**0.5)
        case "qwen2.5vl_merger":
            vision["n_wa_pattern"] = tower.fullatt_block_indexes[0] + 1
        case "pixtral":
            vision["spatial_merge_size"] = config.spatial_merge_size
    activation = "silu" if getattr(tower, "hidden_act", "") == "silu" else "gelu"
    key = "clip.vision.projector_type" if projector == "gemma4v" else "clip.projector_type"
    general = {"general.type": "mmproj", key: projector, f"clip.use_{activation}": True}
    return general | {f"clip.vision.{key}": value for key, value in vision.items()}


def _laid_out(names, config, name, tensor):
    tower = config.vision_config
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    if found := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(.*)", name):
        name = (
            f"model.visual.deepstack_merger_list.{tower.deepstack_visual_indexes[int(found[1])]}.{found[2]}"
        )
    if tensor.ndim == 5:
        return {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
    parts = {name: torch.atleast_1d(tensor)}
    if ".qkv." in name and config.model_type == "qwen2_5_vl":
        parts = {name.replace("qkv", part): own for part, own in zip("qkv", tensor.chunk(3), strict=True)}
    elif re.search("attention.[qk]_proj", name):
        parts[name] = tensor.unflatten(0, (tower.num_attention_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    elif "patch_embedder.input_proj" in name:
        parts[name] = tensor.unflatten(1, (tower.patch_size, tower.patch_size, 3)).permute(0, 3, 1, 2)
    elif "soft_emb_norm" in name:
        parts[name] = tensor + 1
    return {_looked_up(names, own): values for own, values in parts.items()}


def _looked_up(names, name):
    """The package lists some of Gemma 4's matrices with their inner module, and some without."""
    module, _, suffix = name.rpartition(".")
    found = names.get_name(name, _SUFFIXES) or names.get_name(f"{module}.linear.{suffix}", _SUFFIXES)
    assert found, name
    return found
