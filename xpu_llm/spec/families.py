"""How each family differs from Llama: in its layers by their config keys, and in its weights' names."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import MoE
from xpu_llm.layers.rope import LinearScaling, Rope
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.rope_config import read_local_rope


def _dense(config: Fields) -> MLP:
    return MLP(config.count("intermediate_size"), config.flag("mlp_bias", False))


def _experts(config: Fields, width_key: str, renormalizes: bool = True) -> MoE:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    if (active := config.count("num_experts_per_tok")) > count:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts ({count})")
    shared_width = config.count("shared_expert_intermediate_size", 0, least=0)
    return MoE(count, count, active, config.count(width_key), shared_width, renormalizes)


def _qwen_experts(config: Fields, index: int) -> MLP | MoE:
    if not isinstance(dense_layers := config.values.get("mlp_only_layers", []), list):
        raise config.invalid("mlp_only_layers", "a list")
    sparse = index not in dense_layers and (index + 1) % config.count("decoder_sparse_step", 1) == 0
    renormalizes = config.flag("norm_topk_prob", False)
    return _experts(config, "moe_intermediate_size", renormalizes) if sparse else _dense(config)


def _is_kind(config: Fields, index: int, kind: str, otherwise: bool) -> bool:
    if (kinds := config.values.get("layer_types")) is None:
        return otherwise
    if not isinstance(kinds, list) or index >= len(kinds):
        raise config.invalid("layer_types", "a list with an entry for each layer")
    if kinds[index] not in (kind, "full_attention"):
        raise InputError(
            f"{config.origin}: layer_types has {kinds[index]!r} for layer {index}. "
            f"This family has {kind} and full_attention."
        )
    return bool(kinds[index] == kind)


def _windowed(config: Fields, index: int, attention: Attention, otherwise: bool) -> Attention:
    if "sliding_window" in config and _is_kind(config, index, "sliding_attention", otherwise):
        return replace(attention, window=config.count("sliding_window"))
    return attention


def _qwen_windowed(config: Fields, index: int, attention: Attention, otherwise: bool) -> Attention:
    return (
        _windowed(config, index, attention, otherwise)
        if config.flag("use_sliding_window", False)
        else attention
    )


def _is_late(config: Fields, index: int) -> bool:
    return index >= config.count("max_window_layers", 28, least=0)


def _llama(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(attention, _dense(config))


def _mistral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_windowed(config, index, attention, True), _dense(config))


def _smollm3(config: Fields, index: int, attention: Attention) -> Layer:
    turns = config.values.get("no_rope_layers")  # despite its name, 1 where a layer has positions
    if turns is not None and not (isinstance(turns, list) and index < len(turns)):
        raise config.invalid("no_rope_layers", "a list with an entry for each layer")
    if not (has_rope := turns[index] if turns else (index + 1) % config.count("no_rope_layer_interval", 4)):
        # Infinitely slow, it turns nothing.
        attention = replace(attention, rope=Rope(attention.head_dim, 1, LinearScaling(math.inf)))
    return Layer(_qwen_windowed(config, index, attention, not has_rope), _dense(config))


def _granite(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(replace(attention, scale_dim=config.number("attention_multiplier", 1) ** -2), _dense(config))


def _granite_scales(config: Fields, model: ModelSpec) -> ModelSpec:
    """It adds a share of each block's result. Dividing the states by it instead changes no norm's output."""
    share = config.number("residual_multiplier", 1)
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1) / share,
        norm_epsilon=model.norm_epsilon / share**2,
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _mixtral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_windowed(config, index, attention, True), _experts(config, "intermediate_size"))


def _qwen2(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qkv_bias=True, output_bias=False)
    attention = _qwen_windowed(config, index, attention, _is_late(config, index))
    return Layer(attention, MLP(config.count("intermediate_size")))


def _qwen2_moe(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qkv_bias=config.flag("qkv_bias", True), output_bias=False)
    attention = _qwen_windowed(config, index, attention, index % 2 == 0 and not _is_late(config, index))
    return Layer(attention, _qwen_experts(config, index))


def _qwen3(config: Fields, index: int, attention: Attention) -> Layer:
    attention = _qwen_windowed(config, index, replace(attention, qk_norm=True), _is_late(config, index))
    return Layer(attention, _dense(config))


def _qwen3_moe(config: Fields, index: int, attention: Attention) -> Layer:
    attention = _qwen_windowed(config, index, replace(attention, qk_norm=True), True)
    return Layer(attention, _qwen_experts(config, index))


def _hybrid_mixer(config: Fields, index: int, attention: Attention) -> Attention | GatedDeltaNet:
    is_between = (index + 1) % config.count("full_attention_interval", 4) != 0
    if not _is_kind(config, index, "linear_attention", is_between):
        return replace(attention, qk_norm=True, output_gate=True)
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    mixer = GatedDeltaNet(*(config.count(f"linear_{key}") for key in keys))
    if mixer.value_heads % mixer.key_heads:
        raise config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
    if mixer.convolution_width < 2:
        raise config.invalid("linear_conv_kernel_dim", "at least 2")
    return mixer


def _qwen3_next(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_hybrid_mixer(config, index, attention), _qwen_experts(config, index))


def _qwen3_5(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_hybrid_mixer(config, index, attention), _dense(config))


def _qwen3_5_moe(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_hybrid_mixer(config, index, attention), _experts(config, "moe_intermediate_size"))


def _gemma2(config: Fields, index: int, attention: Attention) -> Layer:
    cap = config.optional_number("attn_logit_softcapping")
    attention = replace(attention, scale_dim=config.number("query_pre_attn_scalar"), score_cap=cap)
    return Layer(_windowed(config, index, attention, index % 2 == 0), _dense(config), post_norms=True)


def _gemma3(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qk_norm=True, scale_dim=config.number("query_pre_attn_scalar"))
    is_local = (index + 1) % config.count("sliding_window_pattern", 6) != 0
    if (attention := _windowed(config, index, attention, is_local)).window is not None:
        attention = replace(attention, rope=read_local_rope(config, attention.head_dim))
    return Layer(attention, _dense(config), post_norms=True)


@dataclass(frozen=True)
class Family:
    architecture: str
    layer: Callable[[Fields, int, Attention], Layer]
    # transformers' own, for keys that published configs leave out.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The modules that differ from those in modules.py. Parts in one module are fused there.
    modules: dict[str, str] = field(default_factory=dict)
    norms_from_zero: bool = False  # a norm's factor is stored less 1
    scales_embedding: bool = False  # by the root of its width
    overflows_float16: bool = False  # in its hidden states
    amend: Callable[[Fields, ModelSpec], ModelSpec] = lambda config, model: model


_LLAMA = {"max_position_embeddings": 2048}
_MISTRAL = Family("Mistral", _mistral, {"sliding_window": 4096})
_MIXTRAL_MODULES = {
    "router": "block_sparse_moe.gate",
    "expert_gate": "block_sparse_moe.experts.{}.w1",
    "expert_up": "block_sparse_moe.experts.{}.w3",
    "expert_down": "block_sparse_moe.experts.{}.w2",
}
_PHI3_MODULES = {
    **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_SMOLLM3 = {"tie_word_embeddings": True, "rope_theta": 2e6, "max_position_embeddings": 32768}
_QWEN3_VL = {"head_dim": 128, "rope_theta": 500_000, "norm_topk_prob": True}
_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True}
_QWEN3_NEXT_MODULES = {
    **dict.fromkeys(("state_query", "state_key", "state_value", "state_gate"), "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(("write", "decay"), "linear_attn.in_proj_ba"),
}
_GEMMA = Family(
    "Gemma",
    _llama,
    {"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"},
    norms_from_zero=True,
    scales_embedding=True,
)
_LATER_GEMMA = _GEMMA.defaults | {
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_GEMMA2 = replace(
    _GEMMA,
    architecture="Gemma2",
    layer=_gemma2,
    defaults=_LATER_GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    modules={"feed_forward_norm": "pre_feedforward_layernorm"},
    overflows_float16=True,
)
_GEMMA3 = _LATER_GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}

# By model_type, less any "_text".
FAMILIES = {
    "llama": Family("Llama", _llama, _LLAMA),
    "qwen2": Family("Qwen2", _qwen2, _QWEN),
    "qwen2_moe": Family("Qwen2Moe", _qwen2_moe, _QWEN),
    "qwen2_vl": Family("Qwen2VL", _qwen2, _QWEN | {"rope_theta": 1e6}),
    "qwen2_5_vl": Family("Qwen2_5_VL", _qwen2, _QWEN | {"rope_theta": 1e6}),
    "qwen3": Family("Qwen3", _qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe, _QWEN),
    "qwen3_vl": Family("Qwen3VL", _qwen3, _QWEN3_VL),
    "qwen3_vl_moe": Family("Qwen3VLMoe", _qwen3_moe, _QWEN3_VL | {"head_dim": None}),
    "qwen3_next": Family("Qwen3Next", _qwen3_next, _HYBRID, _QWEN3_NEXT_MODULES, norms_from_zero=True),
    "qwen3_5": Family("Qwen3_5", _qwen3_5, _HYBRID, norms_from_zero=True),
    "qwen3_5_moe": Family("Qwen3_5Moe", _qwen3_5_moe, _HYBRID, norms_from_zero=True),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, architecture="Ministral"),
    "mixtral": Family("Mixtral", _mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, _MIXTRAL_MODULES),
    "phi3": Family("Phi3", _mistral, {"rms_norm_eps": 1e-5}, _PHI3_MODULES),
    "smollm3": Family("SmolLM3", _smollm3, _SMOLLM3),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": replace(_GEMMA2, architecture="Gemma3", layer=_gemma3, defaults=_GEMMA3),
    "granite": Family("Granite", _granite, _LLAMA, overflows_float16=True, amend=_granite_scales),
}
