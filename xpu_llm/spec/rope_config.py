"""Reads the position encoding from config.json, under its old and its new key names."""

import math

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.layers.rope import (
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    OtherScaling,
    ProportionalScaling,
    Rope,
    RopeScaling,
    YarnScaling,
)

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def read_rope(config: Fields, head_dim: int) -> Rope:
    return _read(config, rope_settings(config), head_dim, config.number("rope_theta", 10_000))


def rope_settings(config: Fields) -> Fields:
    """Where kinds of layer differ, that of full attention."""
    rope = config.section("rope_parameters")
    if "full_attention" in rope or "sliding_attention" in rope:
        rope = rope.section("full_attention")
    if (older := config.section("rope_scaling")).values:
        # It may have been added to a newer config, whose other keys then still hold.
        kept = {key: value for key, value in rope.values.items() if key not in ("rope_type", "type")}
        rope = Fields(kept | older.values, older.origin)
    return rope


def read_local_rope(config: Fields, head_dim: int) -> Rope:
    """That of Gemma's windowed layers."""
    rope = config.section("rope_parameters").section("sliding_attention")
    return _read(config, rope, head_dim, config.number("rope_local_base_freq", 10_000))


def _read(config: Fields, rope: Fields, head_dim: int, theta: float) -> Rope:
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if rope.values.get("rope_type") == "proportional":
        return Rope(
            head_dim, rope.number("rope_theta", theta), ProportionalScaling(share, rope.number("factor", 1))
        )
    if (width := int(head_dim * min(share, 1))) % 2 or not width:
        raise InputError(
            f"{config.origin}: partial_rotary_factor {share} leaves {width} of a head's {head_dim} "
            "dimensions, and rotary positions need a positive even number."
        )
    context = config.count("max_position_embeddings")
    original_context = config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, context))
    return Rope(
        width, rope.number("rope_theta", theta), _read_scaling(rope, width, context, original_context)
    )


def _read_scaling(rope: Fields, width: int, context: int, original_context: int) -> RopeScaling | None:
    match kind := rope.text("rope_type", rope.text("type", "default")):
        # Dynamic scaling only begins past max_position_embeddings, where no request may go.
        # mrope differs from the default only for images.
        case "default" | "dynamic" | "mrope":
            return None
        case "longrope" | "su" | "yarn" if kind != "yarn" or "long_factor" in rope:  # Phi-3's three names
            growth = math.log(max(rope.number("factor", context / original_context), 1))
            amplitude = rope.number(
                "attention_factor", (1 + growth / math.log(max(original_context, 2))) ** 0.5
            )
            short, long = (rope.numbers(key, width // 2) for key in ("short_factor", "long_factor"))
            return LongScaling(short, long, original_context, amplitude)
        case "linear":
            return LinearScaling(rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            return Llama3Scaling(rope.number("factor"), original_context, low, high)
        case "yarn":
            factor = rope.number("factor", context / original_context)
            return YarnScaling(
                factor,
                original_context,
                fast_rotations=rope.number("beta_fast", 32),
                slow_rotations=rope.number("beta_slow", 1),
                amplitude=rope.number("attention_factor", _yarn_amplitude(rope, factor)),
                truncate=rope.flag("truncate", True),
            )
    return OtherScaling(kind)


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
