"""Reads each family's tower from config.json. The defaults are those of transformers."""

import math
from collections.abc import Callable
from dataclasses import replace

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.layers.kind import Activation
from xpu_llm.spec.families.reading import listed
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.rope_config import rope_settings
from xpu_llm.spec.vision import CHANNELS, AxialRope, MRope, Projector, VisionSpec

SERVED_TOWERS = "SmolVLM, Idefics3, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3, Gemma 4 and Mistral 3"
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LEVELS = 255


def read_tower(config: Fields, processor: Fields, model: ModelSpec) -> VisionSpec:
    """`processor` has the image processor's settings."""
    kind = config.text("model_type", model.family).removesuffix("_text")
    if kind not in _READERS:
        raise InputError(
            f"{config.origin}: the vision tower of {kind} is not supported. Supported: {SERVED_TOWERS}."
        )
    vision = config.section("vision_config")
    spec = _READERS[kind](config, vision, model)
    if spec.heads % spec.kv_heads:
        raise vision.invalid("num_key_value_heads", f"a divisor of the {spec.heads} heads")
    if not spec.head_dim or spec.head_dim % (4 if spec.rope else 2):
        raise InputError(f"{vision.origin}: a vision tower's heads cannot have the size {spec.head_dim}.")
    if spec.output_width != model.hidden_size or spec.deepstack > len(model.layers):
        raise InputError(
            f"{config.origin}: the vision tower is for another model. It gives {1 + spec.deepstack} x "
            f"{spec.output_width} values for a token, and the model has {len(model.layers)} layers of "
            f"{model.hidden_size}."
        )
    return _with_pixel_scale(spec, processor)


def _siglip(
    family: str, vision: Fields, model: ModelSpec, width: int, heads: int, patch_size: int
) -> VisionSpec:
    width, heads = vision.count("hidden_size", width), vision.count("num_attention_heads", heads)
    patch_size, epsilon = vision.count("patch_size", patch_size), vision.number("layer_norm_eps", 1e-6)
    return VisionSpec(
        family,
        patch_size,
        merge=1,
        depth=vision.count("num_hidden_layers", 12),
        width=width,
        inner_width=vision.count("intermediate_size", 3072),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        activation=_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        epsilon=epsilon,
        projector=Projector(epsilon=epsilon),
        output_width=model.hidden_size,
        has_patch_bias=True,
        positions="square",
        position_side=vision.count("image_size", 224, least=patch_size) // patch_size,
        has_layer_norms=True,
        has_bias=True,
    )


def _idefics3(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    spec = _siglip("idefics3", vision, model, width=1152, heads=16, patch_size=32)
    if spec.position_side % (merge := config.count("scale_factor", 2)):
        raise config.invalid("scale_factor", f"a divisor of an image's {spec.position_side} patches a side")
    return replace(spec, merge=merge, image_token=_image_token(config, 128257))


def _gemma3(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    spec = _siglip("gemma3", vision, model, width=768, heads=12, patch_size=16)
    side = math.isqrt(tokens := config.count("mm_tokens_per_image", 256))
    if side**2 != tokens or spec.position_side % side:
        raise config.invalid("mm_tokens_per_image", f"the square of a divisor of {spec.position_side}")
    return replace(
        spec,
        merge=spec.position_side // side,
        projector=replace(spec.projector, pools=True, token_norm="rms"),
        outgrows_float16=True,
        image_token=_image_token(config, 262144),
        spans="whole",
    )


def _gemma4(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    width, epsilon = vision.count("hidden_size", 768), vision.number("rms_norm_eps", 1e-6)
    standardizes = vision.flag("standardize", False)
    is_bidirectional = config.section("text_config").values.get("use_bidirectional_attention") == "vision"
    return VisionSpec(
        "gemma4",
        vision.count("patch_size", 16),
        merge=vision.count("pooling_kernel_size", 3),
        depth=vision.count("num_hidden_layers", 16),
        width=width,
        inner_width=vision.count("intermediate_size", 3072),
        heads=vision.count("num_attention_heads", 12),
        kv_heads=vision.count("num_key_value_heads", 12),
        head_dim=vision.count("head_dim", 64),
        activation=_activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
        epsilon=epsilon,
        # The epsilon stands in for a factor of the width's root before the norm.
        projector=Projector(False, True, standardizes, "plain", epsilon=epsilon / width),
        output_width=model.hidden_size,
        positions="axes",
        position_side=vision.count("position_embedding_size", 10240),
        rope=AxialRope(_theta(vision, 100), columns_first=True),
        is_gated=True,
        has_post_norms=True,
        norms_heads=True,
        is_clipped=vision.flag("use_clipped_linears", False),
        outgrows_float16=True,
        image_token=_image_token(config, 258880),
        spans="in window" if is_bidirectional else None,
    )


def _qwen(
    family: str, vision: Fields, patch_size: int, depth: int, width: int, inner_width: int, activation: str
) -> VisionSpec:
    width, heads = vision.count("hidden_size", width), vision.count("num_heads", 16)
    merge = vision.count("spatial_merge_size", 2)
    return VisionSpec(
        family,
        vision.count("patch_size", patch_size),
        merge,
        depth=vision.count("depth", depth),
        width=width,
        inner_width=vision.count("intermediate_size", inner_width),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        activation=_activation(vision, "hidden_act", activation),
        epsilon=1e-6,
        projector=Projector(inner_width=width * merge**2, has_bias=True),
        output_width=vision.count("out_hidden_size", 3584),
        frames=vision.count("temporal_patch_size", 2),
        rope=AxialRope(_theta(vision, 10_000)),
        has_bias=True,
        outgrows_float16=True,
    )


def _qwen2_5_vl(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    spec = _qwen("qwen2_5_vl", vision, 14, depth=32, width=3584, inner_width=3420, activation="silu")
    token_size = spec.patch_size * spec.merge
    return replace(
        spec,
        mean=_CLIP_MEAN,
        std=_CLIP_STD,
        is_gated=True,
        window=vision.count("window_size", 112, least=token_size) // token_size,
        whole_blocks=_blocks(vision, "fullatt_block_indexes", (7, 15, 23, 31), spec.depth),
        image_token=_image_token(config, 151655),
        mrope=_mrope(config, model, (16, 24, 24), is_interleaved=False),
    )


def _qwen3_vl(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    spec = _qwen3(vision)
    return replace(
        spec,
        deepstack_blocks=_blocks(vision, "deepstack_visual_indexes", (8, 16, 24), spec.depth),
        image_token=_image_token(config, 151655),
        mrope=_mrope(config, model, (24, 20, 20), is_interleaved=True),
    )


def _qwen3_5(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    mrope = _mrope(config, model, (11, 11, 10), is_interleaved=True)
    return replace(_qwen3(vision), image_token=_image_token(config, 248056), mrope=mrope)


def _qwen3(vision: Fields) -> VisionSpec:
    spec = _qwen("qwen3_vl", vision, 16, 27, width=1152, inner_width=4304, activation="gelu_pytorch_tanh")
    side = math.isqrt(positions := vision.count("num_position_embeddings", 2304))
    if side**2 != positions:
        raise vision.invalid("num_position_embeddings", "a square number")
    return replace(spec, has_patch_bias=True, positions="square", position_side=side, has_layer_norms=True)


def _mistral3(config: Fields, vision: Fields, model: ModelSpec) -> VisionSpec:
    width, heads = vision.count("hidden_size", 1024), vision.count("num_attention_heads", 16)
    depth = vision.count("num_hidden_layers", 24)
    last = config.values.get("vision_feature_layer", -1)
    if type(last) is not int or not 0 < abs(last) <= depth:
        raise config.invalid("vision_feature_layer", f"one of the tower's {depth} layers")
    projector = Projector(
        narrows=True,
        inner_width=model.hidden_size,
        activation=_activation(config, "projector_hidden_act", "gelu"),
        has_bias=config.flag("multimodal_projector_bias", False),
        epsilon=model.norm_epsilon,
    )
    return VisionSpec(
        "mistral3",
        vision.count("patch_size", 16),
        merge=config.count("spatial_merge_size", 2),
        depth=last % (depth + 1),
        width=width,
        inner_width=vision.count("intermediate_size", 4096),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        activation=_activation(vision, "hidden_act", "gelu"),
        epsilon=1e-5,
        projector=projector,
        output_width=model.hidden_size,
        mean=_CLIP_MEAN,
        std=_CLIP_STD,
        rope=AxialRope(_theta(vision, 10_000), alternates=True),
        norms_input=True,
        is_gated=True,
        image_token=_image_token(config, 10),
    )


_READERS: dict[str, Callable[[Fields, Fields, ModelSpec], VisionSpec]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    "qwen2_5_vl": _qwen2_5_vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen3_5),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}


def _activation(config: Fields, key: str, default: str) -> Activation:
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise config.invalid(key, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _theta(vision: Fields, default: float) -> float:
    return vision.section("rope_parameters").number("rope_theta", vision.number("rope_theta", default))


def _image_token(config: Fields, default: int) -> int:
    return config.count("image_token_id", config.count("image_token_index", default, least=0), least=0)


def _whole_numbers(config: Fields, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
    values = tuple(listed(config, key)) if key in config else default
    if not all(type(value) is int and value >= 0 for value in values):
        raise config.invalid(key, "a list of whole numbers")
    return values


def _blocks(vision: Fields, key: str, default: tuple[int, ...], depth: int) -> tuple[int, ...]:
    if list(blocks := _whole_numbers(vision, key, default)) != sorted(set(blocks)):
        raise vision.invalid(key, "in rising order")
    return tuple(block for block in blocks if block < depth)


def _mrope(config: Fields, model: ModelSpec, default: tuple[int, ...], is_interleaved: bool) -> MRope:
    rope = rope_settings(Fields(config.values | config.section("text_config").values, config.origin))
    sections = _whole_numbers(rope, "mrope_section", default)
    pairs = max((own.width // 2 for own in model.ropes), default=0)
    if len(sections) != 3 or not (is_interleaved or sum(sections) == pairs):
        raise rope.invalid("mrope_section", f"three numbers that add up to a head's {pairs} rotary pairs")
    return MRope(sections, is_interleaved)


def _with_pixel_scale(spec: VisionSpec, processor: Fields) -> VisionSpec:
    """One mean and one deviation stand for all that is done to a pixel."""
    centres_itself = spec.family == "gemma4"  # it takes pixels from 0 to 1, and brings them to -1 to 1
    mean, std = (0.0,) * CHANNELS, (1.0,) * CHANNELS
    if processor.flag("do_normalize", not centres_itself):
        mean = _by_channel(processor, "image_mean", mean if centres_itself else spec.mean)
        std = _by_channel(processor, "image_std", std if centres_itself else spec.std)
    if not all(std):
        raise processor.invalid("image_std", "without zeros")
    if centres_itself:
        mean, std = tuple(m + s / 2 for m, s in zip(mean, std, strict=True)), tuple(s / 2 for s in std)
    factor = processor.number("rescale_factor", 1 / _LEVELS) if processor.flag("do_rescale", True) else 1
    mean, std = (tuple(value / (factor * _LEVELS) for value in values) for values in (mean, std))
    return replace(spec, mean=mean, std=std)


def _by_channel(processor: Fields, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    given = processor.values.get(key, list(default))
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS or not all(type(v) in (int, float) and math.isfinite(v) for v in values):
        raise processor.invalid(key, f"a list of {CHANNELS} numbers")
    return tuple(map(float, values))
