"""Reads the settings of llama.cpp's mmproj files, by way of the config.json that they were made from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import GgufFile, read_part
from xpu_llm.checkpoint.vision.names import IN_MMPROJ
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.vision import VisionSpec
from xpu_llm.spec.vision.families import SERVED_TOWERS, read_tower

# By projector type: the tower's family, and what those of the text models that it suits start with.
_FAMILIES = {
    "idefics3": ("idefics3", ("llama", "idefics3", "smolvlm")),
    "gemma3": ("gemma3", ("gemma3",)),
    "gemma4v": ("gemma4", ("gemma4",)),
    "qwen2.5vl_merger": ("qwen2_5_vl", ("qwen2",)),
    "qwen3vl_merger": ("qwen3_vl", ("qwen3",)),
    "pixtral": ("mistral3", ("llama", "mistral", "ministral")),
}
_VISION = "clip.vision."


def open_mmproj(path: Path) -> GgufFile:
    file = read_part(path)
    if file.settings.values.get("general.architecture") != "clip":
        raise InputError(f"{path} is no mmproj file: its general.architecture is not clip.")
    if "v.patch_embd.weight" not in file:
        raise InputError(f"{path} holds no vision tower that is supported. Supported: {SERVED_TOWERS}.")
    return file


def has_swapped_names(file: GgufFile) -> bool:
    """Older converters called the first matrix of a feed-forward network ffn_down, and the second ffn_up."""
    shape = file.tensor("v.blk.0.ffn_down.weight").shape
    return shape[0] != shape[-1] == file.settings.count(f"{_VISION}embedding_length")


def read_mmproj(path: Path, model: ModelSpec, text: Fields) -> VisionSpec:
    """`text` has what the text model's files say about images, under the keys of config.json."""
    file = open_mmproj(path)
    kind = file.settings.text(f"{_VISION}projector_type", file.settings.text("clip.projector_type", "mlp"))
    if kind not in _FAMILIES:
        raise InputError(
            f"{path} has the projector {kind}, which is not supported. Supported: {SERVED_TOWERS}."
        )
    family, text_families = _FAMILIES[kind]
    naming = IN_MMPROJ[family]
    width = file.tensor(f"{naming.modules['projector.last']}.weight").shape[-naming.turns_last]
    if width != model.hidden_size or not model.family.startswith(text_families):
        raise InputError(
            f"{path} is for another model: it is a tower of {family} for a hidden size of {width}, and this "
            f"is {model.family} with {model.hidden_size}."
        )
    if family.startswith("qwen") and "mrope_section" not in text:
        raise InputError(f"{path} is for another model: this one has no rotary sections for images.")
    outer, vision = _config(file, family)
    text_config = text.values | {"rope_parameters": {"mrope_section": text.values.get("mrope_section")}}
    config = outer | {"model_type": family, "text_config": text_config}
    config["vision_config"] = vision | {"out_hidden_size": width}
    processor = {key: file.settings.values.get(_VISION + key) for key in ("image_mean", "image_std")}
    spec = read_tower(Fields(config, str(path)), Fields(processor, str(path)), model)
    return replace(
        spec, image_token=text.count("image_token_id", least=0) if "image_token_id" in text else None
    )


def _config(file: GgufFile, family: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outer keys, and those of `vision_config`. Several of a file's own sizes are placeholders."""

    def count(key: str, default: int | None = None) -> int:
        return file.settings.count(_VISION + key, default)

    def shape(module: str) -> tuple[int, ...]:
        return file.tensor(f"v.{module}.weight").shape

    depth, heads = count("block_count"), count("attention.head_count")
    shape(f"blk.{depth - 1}.ln1")  # so that a wrong count is named before anything follows from it
    epsilon = file.settings.number(f"{_VISION}attention.layer_norm_epsilon", 1e-6)
    vision: dict[str, Any] = {
        **dict.fromkeys(("num_hidden_layers", "depth"), depth),
        **dict.fromkeys(("num_attention_heads", "num_heads"), heads),
        **dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), epsilon),
        "hidden_size": count("embedding_length"),
        "intermediate_size": shape("blk.0.ffn_down" if has_swapped_names(file) else "blk.0.ffn_up")[0],
        "patch_size": count("patch_size"),
        "hidden_act": "silu" if file.settings.flag("clip.use_silu", False) else None,
    }
    outer: dict[str, Any] = {}
    match family:
        case "idefics3":
            vision["image_size"], outer["scale_factor"] = count("image_size"), count("projector.scale_factor")
        case "gemma3":
            vision["image_size"] = count("image_size")
            side = count("image_size") // count("patch_size") // count("projector.scale_factor", 4)
            outer["mm_tokens_per_image"] = side**2
        case "gemma4":
            head_dim = shape("blk.0.attn_q_norm")[0] or 1
            vision |= {
                "head_dim": head_dim,
                "num_key_value_heads": shape("blk.0.attn_k")[0] // head_dim,
                "pooling_kernel_size": count("projector.scale_factor", 3),
                "position_embedding_size": shape("position_embd")[-2:][0],
                "use_clipped_linears": "v.blk.0.attn_q.input_min" in file,
                "standardize": "v.std_bias" in file,
            }
        case "qwen2_5_vl":
            period = count("n_wa_pattern")
            vision["fullatt_block_indexes"] = list(range(period - 1, depth, period))
            vision["window_size"] = count("window_size", 112)
        case "qwen3_vl":
            vision |= {
                "spatial_merge_size": count("spatial_merge_size", 2),
                "num_position_embeddings": shape("position_embd")[0],
                "deepstack_visual_indexes": [
                    i for i in range(depth) if f"v.deepstack.{i}.fc1.weight" in file
                ],
            }
        case "mistral3":
            if "mm.patch_merger.weight" not in file:
                raise InputError(f"{file.path} is the first Pixtral's, which is not supported.")
            outer["spatial_merge_size"] = count("spatial_merge_size", 2)
            outer["multimodal_projector_bias"] = "mm.1.bias" in file
    return outer, vision
