"""Llama, and the families that are nearly the same."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import ClampedSwiglu, Routing
from xpu_llm.layers.rope import NO_ROPE, QueryScaling
from xpu_llm.spec.families.family import Family, networks
from xpu_llm.spec.families.reading import (
    dense,
    entry,
    experts,
    is_kind,
    listed,
    qwen_windowed,
    sigmoid_experts,
    windowed,
)
from xpu_llm.spec.rope_config import rope_settings


def _llama(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(attention, dense(config))


def _mistral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(windowed(config, index, attention, True), dense(config))


def _ministral3(config: Fields, index: int, attention: Attention) -> Layer:
    settings = rope_settings(config)
    if settings.values.get("llama_4_scaling_beta"):
        scaling = QueryScaling(
            settings.number("llama_4_scaling_beta"), settings.count("original_max_position_embeddings")
        )
        attention = replace(attention, rope=replace(attention.rope, query_scaling=scaling))
    if "sliding_window" in config:
        attention = replace(attention, window=config.count("sliding_window"))
    return Layer(attention, dense(config))


def _has_rope(config: Fields, index: int) -> bool:
    """Despite its name, no_rope_layers has 1 where a layer has positions."""
    return bool(
        entry(config, "no_rope_layers", index, (index + 1) % config.count("no_rope_layer_interval", 4))
    )


def _smollm3(config: Fields, index: int, attention: Attention) -> Layer:
    if not (has_rope := _has_rope(config, index)):
        attention = replace(attention, rope=NO_ROPE)
    return Layer(qwen_windowed(config, index, attention, not has_rope), dense(config))


def _mixtral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(windowed(config, index, attention, True), experts(config, "intermediate_size"))


def _llama4(config: Fields, index: int, attention: Attention) -> Layer:
    if has_rope := _has_rope(config, index):
        # Its norm follows the turning, which keeps a head's length, so it may as well come first.
        rope = replace(attention.rope, is_interleaved=True)
        attention = replace(
            attention, rope=rope, qk_norm="plain" if config.flag("use_qk_norm", True) else None
        )
    else:
        scaling = QueryScaling(config.number("attn_scale", 0.1), config.count("floor_scale", 8192), offset=1)
        is_tuned = config.values.get("attn_temperature_tuning", True)
        attention = replace(attention, rope=replace(NO_ROPE, query_scaling=scaling if is_tuned else None))
    if "attention_chunk_size" in config and is_kind(config, index, "chunked_attention", has_rope):
        attention = replace(attention, window=config.count("attention_chunk_size"), is_chunked=True)
    is_sparse = (index + 1) % config.count("interleave_moe_layer_step", 1) == 0
    if not (index in listed(config, "moe_layers") if "moe_layers" in config else is_sparse):
        return Layer(attention, MLP(config.count("intermediate_size_mlp")))
    moe = experts(config, "intermediate_size", renormalizes=False)
    return Layer(
        attention,
        replace(moe, shared_width=moe.width, gates_shared=False, routing=Routing(), weighs_inputs=True),
    )


def _gpt_oss(config: Fields, index: int, attention: Attention) -> Layer:
    swiglu = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
    moe = replace(experts(config, "intermediate_size"), bias=True, swiglu=swiglu)
    return Layer(windowed(config, index, replace(attention, has_sinks=True), index % 2 == 0), moe)


def _minimax_m2(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(replace(attention, qk_norm="whole"), sigmoid_experts(config, "intermediate_size", epsilon=0))


def _rotary_dim(config: Fields) -> dict[str, Any]:
    if "rotary_dim" not in config or "partial_rotary_factor" in config:
        return {}
    # The half keeps the product from being rounded down.
    return {"partial_rotary_factor": (config.count("rotary_dim") + 0.5) / config.count("head_dim")}


def _default_rope(**settings: Any) -> Callable[[Fields], dict[str, Any]]:
    return lambda config: {} if rope_settings(config).values else {"rope_parameters": settings}


LLAMA = Family("Llama", _llama, {"max_position_embeddings": 2048})
_MISTRAL = Family("Mistral", _mistral, {"sliding_window": 4096})
_MIXTRAL = Family(
    "Mixtral",
    _mixtral,
    {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    {"router": "block_sparse_moe.gate", **networks(("w1", "w3", "w2"), expert="block_sparse_moe.experts.{}")},
    {"block_sparse_moe": "mlp"},
)
_PHI3_MODULES = {
    **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
}
_SMOLLM3 = {"tie_word_embeddings": True, "rope_theta": 2e6, "max_position_embeddings": 32768}
_LARGE = {"head_dim": 128, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
_YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384}

FAMILIES = {
    "llama": LLAMA,
    "llama4": Family(
        "Llama4",
        _llama4,
        _LARGE
        | {
            "rope_theta": 5e5,
            "attention_chunk_size": 8192,
            "intermediate_size_mlp": 16384,
            "num_experts_per_tok": 1,
        },
        {
            "router": "feed_forward.router",
            **networks(
                dense="feed_forward", shared="feed_forward.shared_expert", expert="feed_forward.experts.{}"
            ),
        },
        turns_experts=True,
    ),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, architecture="Ministral"),
    "ministral3": Family(
        "Ministral3",
        _ministral3,
        _LARGE,
        translate=_default_rope(
            **_YARN, rope_theta=1e6, mscale=1, mscale_all_dim=1, llama_4_scaling_beta=0.1
        ),
    ),
    "mixtral": _MIXTRAL,
    "phi3": Family("Phi3", _mistral, {"rms_norm_eps": 1e-5}, _PHI3_MODULES),
    "smollm3": Family("SmolLM3", _smollm3, _SMOLLM3),
    "gpt_oss": Family(
        "GptOss",
        _gpt_oss,
        _LARGE
        | {"head_dim": 64, "rope_theta": 150_000, "sliding_window": 128, "attention_bias": True}
        | {"torch_dtype": "bfloat16"},  # its published configs name no type
        {"router": "mlp.router"},
        turns_experts=True,
        alternates_experts=True,
        overflows_float16=True,
        translate=_default_rope(
            rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
        ),
    ),
    "minimax_m2": replace(
        _MIXTRAL,
        architecture="MiniMaxM2",
        layer=_minimax_m2,
        defaults={"head_dim": 128, "rope_theta": 5e6},
        modules=_MIXTRAL.modules | {"router_offsets": "block_sparse_moe.e_score_correction_bias"},
        translate=_rotary_dim,
        implemented={
            "scoring_func": ["sigmoid"],
            "qk_norm_type": ["per_layer"],
            "use_qk_norm": [True],
            "use_routing_bias": [True],
            "shared_intermediate_size": [0],
        },
    ),
}
