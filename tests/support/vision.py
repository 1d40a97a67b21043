"""A small model with a vision tower for each family, and what transformers makes of an image."""

import copy
import json

import numpy as np
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.families import MODELS
from xpu_llm.ipc.messages import ImageTile

IMAGE_TOKEN, IMAGE_START, IMAGE_END = 290, 291, 292
MEAN, STD = [0.45, 0.5, 0.4], [0.25, 0.3, 0.35]

_TOWER = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _TOWER | {"patch_size": 4, "image_size": 32}
_QWEN_TOKENS = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 293,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_QWEN = {"hidden_size": 48, "intermediate_size": 70, "depth": 3, "num_heads": 2, "out_hidden_size": 72}
_QWEN3 = _QWEN | {"patch_size": 4, "num_position_embeddings": 25}
_GEMMA4 = _TOWER | {"patch_size": 4, "num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 200}
_GEMMA4_TOKENS = {
    "image_token_id": IMAGE_TOKEN,
    "boi_token_id": IMAGE_START,
    "eoi_token_id": IMAGE_END,
    "video_token_id": 293,
    "audio_token_id": 294,
}
_ROPE = {"rope_type": "default", "rope_theta": 900.0}


def _model(text, family, tower, beside, **changes):
    return MODELS[text] | {"family": family, "beside": beside | {"vision_config": tower}} | changes


def _smol(family, image_size, scale_factor):
    beside = {"image_token_id": IMAGE_TOKEN, "scale_factor": scale_factor, "pad_token_id": 0}
    return _model("llama", family, _SIGLIP | {"image_size": image_size}, beside, model_type="llama")


def _qwen(text, family, tower, sections, **rope):
    rope_parameters = _ROPE | {"mrope_section": sections, **rope}
    return _model(text, family, tower, _QWEN_TOKENS, rope_parameters=rope_parameters)


_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0, 1]}
_INTERLEAVED = {"mrope_interleaved": True}
_PARTIAL = _INTERLEAVED | {"partial_rotary_factor": 0.4}
VISION_MODELS = {
    "idefics3": _smol("idefics3", 32, 2),
    "smolvlm": _smol("smolvlm", 26, 3),  # the last pixels of a side are in no patch, as in the 2.2B model
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", "qwen2_5_vl", _QWEN | {"patch_size": 14, "fullatt_block_indexes": [1]}, [1, 3, 2]
    ),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl", _DEEPSTACK, [2, 2, 2], **_INTERLEAVED),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_vl_moe", _DEEPSTACK, [3, 2, 1], **_INTERLEAVED),
    "qwen3_5": _qwen("qwen3_5 with vision", "qwen3_5", _QWEN3, [3, 3, 2], **_PARTIAL),
    "qwen3_5_moe": _qwen("qwen3_5_moe with vision", "qwen3_5_moe", _QWEN3, [3, 3, 2], **_PARTIAL),
    "gemma3": _model(
        "gemma3",
        "gemma3",
        _SIGLIP | {"vision_use_head": False},
        {
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE_TOKEN,
            "boi_token_index": IMAGE_START,
            "eoi_token_index": IMAGE_END,
        },
    ),
    # As the small models: inputs for each layer, clipped matrices, and causal image tokens.
    "gemma4": _model("gemma4", "gemma4", _GEMMA4 | {"use_clipped_linears": True}, _GEMMA4_TOKENS),
    "gemma4_moe": _model(
        "gemma4_moe",
        "gemma4",
        _GEMMA4 | {"standardize": True, "num_key_value_heads": 1, "head_dim": 32},
        _GEMMA4_TOKENS,
        use_bidirectional_attention="vision",
    ),
    "mistral3": _model(
        "mistral with vision",
        "mistral3",
        _TOWER | {"patch_size": 4, "image_size": 128, "hidden_act": "silu"},
        {"image_token_index": IMAGE_TOKEN, "multimodal_projector_bias": True},
    ),
}


def _processor(config):
    """With the keys that the family's published models have."""
    tower, scale = config.vision_config, {"image_mean": MEAN, "image_std": STD}
    match config.model_type:
        case "idefics3" | "smolvlm":
            return scale | {
                "image_processor_type": type(config).__name__.replace("Config", "ImageProcessor"),
                "size": {"longest_edge": 2 * tower.image_size},
                "max_image_size": {"longest_edge": tower.image_size},
            }
        case "gemma3":
            return scale | {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": tower.image_size, "width": tower.image_size},
                "image_seq_length": config.mm_tokens_per_image,
            }
        case "gemma4":
            return {
                "image_processor_type": "Gemma4ImageProcessor",
                "do_normalize": False,
                "image_mean": [0.0] * 3,
                "image_std": [1.0] * 3,
                "patch_size": tower.patch_size,
                "pooling_kernel_size": tower.pooling_kernel_size,
                "max_soft_tokens": 70,
            }
        case "mistral3":
            return scale | {
                "image_processor_type": "PixtralImageProcessor",
                "patch_size": tower.patch_size,
                "size": {"longest_edge": 64},
            }
    token_pixels = (tower.patch_size * tower.spatial_merge_size) ** 2
    return scale | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": tower.patch_size,
        "merge_size": tower.spatial_merge_size,
        "temporal_patch_size": tower.temporal_patch_size,
        "size": {"shortest_edge": 4 * token_pixels, "longest_edge": 64 * token_pixels},
    }


def write_vision_model(folder, name, **changes):
    """Returns the model as transformers loads it. `changes` are as for `write_checkpoint`."""
    model = write_checkpoint(folder, **copy.deepcopy(VISION_MODELS[name]) | changes)
    if model.config.model_type == "gemma4":
        _adjust_gemma4(model)
        model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_processor(model.config)))
    return model


def _adjust_gemma4(model):
    """Fresh bounds clip nothing, and a fresh standardization changes nothing."""
    for layer in model.model.vision_tower.encoder.layers:
        layer.self_attn.q_norm.weight.data *= 0.25  # nothing else scales the scores
    for name, buffer in model.model.vision_tower.named_buffers():
        if name.endswith(("_min", "_max")):
            buffer.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif name.startswith("std_"):
            buffer.normal_(*((0, 3) if name == "std_bias" else (1, 0.3)))


def random_pixels(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def tile_of(pixels, start=0, end=0):
    return ImageTile(start, end, pixels.shape[1], pixels.shape[0], pixels.tobytes(), b"")


def image_inputs(config, pixels, mean=MEAN, std=STD):
    """What the family's processor gives its model for one image that needs no resizing."""
    image, tower = torch.from_numpy(pixels.copy()).float() / 255, config.vision_config
    height, width, size = *pixels.shape[:2], tower.patch_size
    rows, columns = height // size, width // size
    if config.model_type == "gemma4":
        patches = image.view(rows, size, columns, size, 3).transpose(1, 2).reshape(1, rows * columns, -1)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        return {"pixel_values": patches, "image_position_ids": places[None]}
    image = ((image - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1).contiguous()
    match config.model_type:
        case "idefics3" | "smolvlm":
            return {"pixel_values": image[None, None]}
        case "gemma3":
            return {"pixel_values": image[None]}
        case "mistral3":
            return {"pixel_values": image[None], "image_sizes": torch.tensor([[height, width]])}
    merge = tower.spatial_merge_size
    frames = image.expand(tower.temporal_patch_size, -1, -1, -1)
    cut = frames.reshape(-1, 3, rows // merge, merge, size, columns // merge, merge, size)
    patches = cut.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
    return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}


@torch.no_grad()
def image_features(model, pixels, mean=MEAN, std=STD):
    """A row for each token, with any deepstack features after its embedding."""
    found = model.model.get_image_features(**image_inputs(model.config, pixels, mean, std), return_dict=True)
    outputs = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    return torch.cat([own if torch.is_tensor(own) and own.dim() == 2 else own[0] for own in outputs], dim=1)
