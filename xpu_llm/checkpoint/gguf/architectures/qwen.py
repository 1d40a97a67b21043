"""Qwen. The files of its models that see images have their text models."""

from collections.abc import Callable
from functools import partial

from xpu_llm.checkpoint.gguf.settings import (
    Config,
    Settings,
    dense,
    experts,
    has_attention_bias,
    layer_types,
    rope_parameters,
)


def _qwen2(settings: Settings, config: Config) -> Config:
    return dense(settings, config, "qwen2")


def _qwen3(settings: Settings, config: Config) -> Config:
    return dense(settings, config, "qwen3") | {"attention_bias": has_attention_bias(settings)}


def _qwen2_moe(settings: Settings, config: Config) -> Config:
    own = {"qkv_bias": has_attention_bias(settings), "norm_topk_prob": False}
    return dense(settings, config, "qwen2_moe") | experts(settings, True) | own


def _qwen3_moe(settings: Settings, config: Config) -> Config:
    own = {"model_type": "qwen3_moe", "norm_topk_prob": settings.flag("expert_weights_norm", True)}
    return _qwen3(settings, config) | experts(settings) | own


def _hybrid(settings: Settings, config: Config, model_type: str) -> Config:
    layers = config["num_hidden_layers"]
    settings.skip("ssm.v_head_reordered")  # layout.py reads it
    period, heads = settings.count("full_attention_interval", 4), settings.count("ssm.time_step_rank")
    hybrid = {
        "model_type": model_type,
        "layer_types": layer_types(
            settings, layers, "linear_attention", "attention.recurrent_layers", period
        ),
        "rope_parameters": rope_parameters(settings, config, may_be_partial=True),
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
    }
    if model_type == "qwen3_5_text":
        return hybrid | {"intermediate_size": settings.count("feed_forward_length")}
    settings.skip("feed_forward_length")  # every layer has experts
    return hybrid | experts(settings, True) | {"norm_topk_prob": settings.flag("expert_weights_norm", True)}


ARCHITECTURES: dict[str, Callable[[Settings, Config], Config]] = {
    **dict.fromkeys(("qwen2", "qwen2vl"), _qwen2),
    "qwen2moe": _qwen2_moe,
    **dict.fromkeys(("qwen3", "qwen3vl"), _qwen3),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    "qwen3next": partial(_hybrid, model_type="qwen3_next"),
    "qwen35": partial(_hybrid, model_type="qwen3_5_text"),
    "qwen35moe": partial(_hybrid, model_type="qwen3_5_moe_text"),
}
