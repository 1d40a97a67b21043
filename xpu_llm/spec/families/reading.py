"""Config keys that several families read alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import MoE, Routing


def dense(config: Fields) -> MLP:
    return MLP(config.count("intermediate_size"), config.flag("mlp_bias", False))


def experts(config: Fields, width_key: str, renormalizes: bool = True) -> MoE:
    keys = "n_routed_experts", "num_local_experts", "num_experts"
    count = config.count(next((key for key in keys if key in config), keys[-1]))
    if (active := config.count("num_experts_per_tok")) > count:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts ({count})")
    shared_width = config.count("shared_expert_intermediate_size", 0, least=0)
    return MoE(count, count, active, config.count(width_key), shared_width, renormalizes)


def sigmoid_experts(config: Fields, width_key: str, epsilon: float = 1e-20) -> MoE:
    """DeepSeek-V3's routing."""
    moe = experts(config, width_key, config.flag("norm_topk_prob", True))
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    if moe.count % groups or (groups > 1 and moe.count < 2 * groups):
        raise config.invalid("n_group", f"a divisor of the {moe.count} experts that leaves two in each group")
    if kept > groups or kept * (moe.count // groups) < moe.active:
        raise config.invalid("topk_group", f"at most n_group, and enough for {moe.active} experts")
    factor = config.number("routed_scaling_factor", 1)
    routing = Routing(has_offsets=True, groups=groups, kept_groups=kept, epsilon=epsilon, factor=factor)
    return replace(moe, routing=routing, gates_shared=False)


def listed(config: Fields, key: str) -> list[Any]:
    if not isinstance(values := config.values.get(key, []), list):
        raise config.invalid(key, "a list")
    return values


def entry(config: Fields, key: str, index: int, otherwise: Any) -> Any:
    """A layer's, in a list that may be left out."""
    if not (values := listed(config, key)):
        return otherwise
    if index >= len(values):
        raise config.invalid(key, "a list with an entry for each layer")
    return values[index]


def layer_type(
    config: Fields, index: int, known: Sequence[str], otherwise: str, key: str = "layer_types"
) -> str:
    if (kind := entry(config, key, index, otherwise)) not in known:
        raise InputError(
            f"{config.origin}: {key} has {kind!r} for layer {index}. This family has {' and '.join(known)}."
        )
    return str(kind)


def is_kind(config: Fields, index: int, kind: str, otherwise: bool) -> bool:
    known = kind, "full_attention"
    return layer_type(config, index, known, known[not otherwise]) == kind


def windowed(config: Fields, index: int, attention: Attention, otherwise: bool) -> Attention:
    if "sliding_window" in config and is_kind(config, index, "sliding_attention", otherwise):
        return replace(attention, window=config.count("sliding_window"))
    return attention


def qwen_windowed(config: Fields, index: int, attention: Attention, otherwise: bool) -> Attention:
    return (
        windowed(config, index, attention, otherwise)
        if config.flag("use_sliding_window", False)
        else attention
    )
