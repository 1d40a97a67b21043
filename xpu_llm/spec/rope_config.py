"""Reads the position encoding from config.json, under its old and its new key names."""

import math

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.model import LinearScaling, Llama3Scaling, OtherScaling, Rope, RopeScaling, YarnScaling


def read_rope(config: Fields, head_dim: int, context: int) -> Rope:
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    original_key = "original_max_position_embeddings"
    original_context = config.count(original_key, rope.count(original_key, context))
    return Rope(int(head_dim * min(share, 1)), theta, _read_scaling(rope, context, original_context))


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
    return OtherScaling(kind)


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
