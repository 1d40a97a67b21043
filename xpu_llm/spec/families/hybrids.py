"""The families with Mamba-2 or short convolutions, and Granite, which has them in its fourth version."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import LayerKind
from xpu_llm.layers.layer import Absent, Layer
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.rope import NO_ROPE
from xpu_llm.layers.short_convolution import ShortConvolution
from xpu_llm.spec.families.family import Family, networks
from xpu_llm.spec.families.llama import LLAMA
from xpu_llm.spec.families.reading import dense, experts, is_kind, layer_type, listed, sigmoid_experts
from xpu_llm.spec.model import ModelSpec

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def _mamba(
    config: Fields, sizes: Sequence[int], epsilon: float, convolution_bias: bool, bias: bool
) -> Mamba2:
    heads, head_dim, groups, state_dim, width = sizes
    if heads % groups or width < 2:
        raise InputError(
            f"{config.origin}: Mamba needs groups that divide its heads, and a convolution of 2 or more."
        )
    return Mamba2(heads, head_dim, groups, state_dim, width, epsilon, convolution_bias, bias)


def _nemotron_keys(config: Fields) -> dict[str, Any]:
    older = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "use_conv_bias": "mamba_conv_bias"}
    kinds = listed(config, "layers_block_type") or listed(config, "layer_types")
    kinds = kinds or [
        _NEMOTRON_LETTERS.get(letter, letter) for letter in config.text("hybrid_override_pattern")
    ]
    keys = {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": config.number("layer_norm_epsilon"),
    }
    return keys | {key: config.values[old] for key, old in older.items() if old in config}


def _nemotron_h(config: Fields, index: int, attention: Attention) -> Layer:
    kind = layer_type(config, index, (*_MAMBA, *_ATTENTION, "mlp", "moe"), "mamba")
    if kind in _ATTENTION:
        return Layer(replace(attention, rope=NO_ROPE), Absent())
    if kind in _MAMBA:
        keys = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
        biases = config.flag("use_conv_bias", True), config.flag("use_bias", False)
        return Layer(
            _mamba(config, [*map(config.count, keys)], config.number("rms_norm_eps"), *biases), Absent()
        )
    if kind == "mlp":
        return Layer(Absent(), replace(dense(config), is_gated=False))
    if config.flag("mlp_bias", False):
        raise config.invalid("mlp_bias", "false in a model with experts")
    moe, shared_width = (
        sigmoid_experts(config, "moe_intermediate_size"),
        config.count("moe_shared_expert_intermediate_size"),
    )
    return Layer(Absent(), replace(moe, shared_width=shared_width, is_gated=False))


def _granite(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(replace(attention, scale_dim=config.number("attention_multiplier", 1) ** -2), dense(config))


def _granite_scales(config: Fields, model: ModelSpec) -> ModelSpec:
    """It adds a share of each block's result. Dividing the states by it instead changes no norm's output."""
    share = config.number("residual_multiplier", 1)
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1) / share,
        norm_epsilon=model.norm_epsilon / share**2,
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _granite_hybrid(config: Fields, index: int, attention: Attention) -> Layer:
    mixer: LayerKind
    if layer_type(config, index, (*_MAMBA, *_ATTENTION), "mamba") in _MAMBA:
        heads, width = (
            config.count("mamba_n_heads"),
            config.count("mamba_expand") * config.count("hidden_size"),
        )
        sizes = heads, width // heads, *map(config.count, ("mamba_n_groups", "mamba_d_state", "mamba_d_conv"))
        biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias", False)
        mixer = _mamba(config, sizes, config.number("rms_norm_eps", 1e-6), *biases)
    else:
        turns = config.values.get("position_embedding_type") == "rope"
        mixer = _granite(config, index, attention if turns else replace(attention, rope=NO_ROPE)).mixer
    has_experts = config.count("num_local_experts", least=0) > 0
    shared_width = config.count("shared_intermediate_size", least=0 if has_experts else 1)
    if not has_experts:
        return Layer(mixer, MLP(shared_width, prefix="shared_"))
    return Layer(
        mixer, replace(experts(config, "intermediate_size"), shared_width=shared_width, gates_shared=False)
    )


def _lfm2_keys(config: Fields) -> dict[str, Any]:
    others = {
        "rms_norm_eps": "norm_eps",
        "tie_word_embeddings": "tie_embedding",
        "intermediate_size": "block_ff_dim",
    }
    return {key: config.values[other] for key, other in others.items() if other in config}


def _lfm2_mixer(config: Fields, index: int, attention: Attention) -> LayerKind:
    convolves = "full_attn_idxs" in config and index not in listed(config, "full_attn_idxs")
    if not is_kind(config, index, "conv", convolves):
        return replace(attention, qk_norm="heads")
    taps = config.count("conv_L_cache", 3, least=2)
    return ShortConvolution(config.count("hidden_size"), taps, config.flag("conv_bias", False))


def _lfm2(config: Fields, index: int, attention: Attention) -> Layer:
    width = config.count("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if factor := config.optional_number("block_ffn_dim_multiplier"):
            width = round_up(int(factor * width), config.count("block_multiple_of", 256))
    return Layer(_lfm2_mixer(config, index, attention), MLP(width))


def _lfm2_moe(config: Fields, index: int, attention: Attention) -> Layer:
    mixer = _lfm2_mixer(config, index, attention)
    if index < config.count("num_dense_layers", 2, least=0):
        return Layer(mixer, dense(config))
    moe = sigmoid_experts(config, "moe_intermediate_size", epsilon=1e-6)
    assert moe.routing is not None
    return Layer(
        mixer, replace(moe, routing=replace(moe.routing, has_offsets=config.flag("use_expert_bias", True)))
    )


def _mamba_modules(home: str) -> dict[str, str]:
    own = {
        "convolution": "conv1d",
        "log_rate": "A_log",
        "step_offset": "dt_bias",
        "skip": "D",
        "state_norm": "norm",
    }
    own |= dict.fromkeys(("state_gate", "state_value", "state_key", "state_query", "decay"), "in_proj")
    return {part: f"{home}.{name}" for part, name in (own | {"state_output": "out_proj"}).items()}


# JSON has no infinity, so writers spell it in their own ways.
_NO_STEP_LIMIT: dict[str, Sequence[object]] = {
    "time_step_limit": [[0, limit] for limit in (math.inf, {"__float__": "Infinity"}, None, 1e308)]
}
_NEMOTRON_MODULES = {
    "embedding": "embeddings",
    "final_norm": "norm_f",
    **dict.fromkeys(("mixer_norm", "feed_forward_norm"), "norm"),
    **{part: f"mixer.{part[0]}_proj" for part in ("query", "key", "value", "output")},
    "router": "mixer.gate",
    "router_offsets": "mixer.gate.e_score_correction_bias",
    **networks(dense="mixer", shared="mixer.shared_experts", expert="mixer.experts.{}"),
    **_mamba_modules("mixer"),
}
_NEMOTRON_SIZES = {
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
}
_GRANITE = Family("Granite", _granite, LLAMA.defaults, overflows_float16=True, amend=_granite_scales)
_GRANITE_MODULES = {
    "router": "block_sparse_moe.router.layer",
    "experts_gate_up": "block_sparse_moe.input_linear.weight",
    "experts_down": "block_sparse_moe.output_linear.weight",
    **networks(expert="block_sparse_moe.experts.{}"),
    **networks(("input_linear", "input_linear", "output_linear"), shared="shared_mlp"),
    **_mamba_modules("mamba"),
}
_GRANITE_SIZES = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
_LFM2 = Family(
    "Lfm2",
    _lfm2,
    {"rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": True, "block_ffn_dim_multiplier": 1},
    {
        "final_norm": "embedding_norm",
        "mixer_norm": "operator_norm",
        "feed_forward_norm": "ffn_norm",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "output": "self_attn.out_proj",
        **dict.fromkeys(("write", "state_gate", "state_value"), "conv.in_proj"),
        "convolution": "conv.conv",
        "state_output": "conv.out_proj",
        "router": "feed_forward.gate",
        "router_offsets": "feed_forward.expert_bias",
        **networks(("w1", "w3", "w2"), dense="feed_forward", expert="feed_forward.experts.{}"),
    },
    translate=_lfm2_keys,
)

FAMILIES = {
    "granite": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE,
        architecture="GraniteMoeHybrid",
        layer=_granite_hybrid,
        defaults=_GRANITE.defaults
        | _GRANITE_SIZES
        | {"shared_intermediate_size": 1024, "num_local_experts": 8},
        modules=_GRANITE_MODULES,
        renamed={"router.layer": "router"},
        implemented=_NO_STEP_LIMIT | {"hidden_act": ["silu", "swish"], "normalization_function": ["rmsnorm"]},
    ),
    "nemotron_h": Family(
        "NemotronH",
        _nemotron_h,
        _NEMOTRON_SIZES | {"head_dim": 128, "layer_norm_epsilon": 1e-5, "num_key_value_heads": 8},
        _NEMOTRON_MODULES,
        overflows_float16=True,
        translate=_nemotron_keys,
        implemented={
            **_NO_STEP_LIMIT,
            "mlp_hidden_act": ["relu2"],
            "mamba_hidden_act": ["silu", "swish"],
            "attention_bias": [False],
            "moe_latent_size": [],
            "sliding_window": [],
        },
        amend=lambda config, model: replace(model, activation="relu"),
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(_LFM2, architecture="Lfm2Moe", layer=_lfm2_moe),
}
