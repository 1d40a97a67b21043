"""Reads the position encoding from config.json, under its old and its new key names."""

import math

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.model import LinearScaling, Llama3Scaling, Rope, RopeScaling, YarnScaling


def read_rope(config: Fields, head_dim: int, context: int) -> Rope:
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise InputError(f"{config.origin}: a partial_rotary_factor other than 1 is not supported.")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    original_key = "original_max_position_embeddings"
    original_context = config.count(original_key, rope.count(original_key, context))
    return Rope(head_dim, theta, _read_scaling(rope, context, original_context))


def _read_scaling(rope: Fields, context: int, original_context: int) -> RopeScaling | None:
    match kind := rope.text("rope_type", rope.text("type", "default")):
        # Dynamic scaling only begins past max_position_embeddings, where no request may go.
        case "default" | "dynamic":
            return None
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
    raise InputError(
        f"{rope.origin}: rope type {kind!r} is not supported. "
        "Supported: default, dynamic, linear, llama3, yarn."
    )


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
