"""Gemma, and Muse Glimmer, which has its four norms to a layer."""

from dataclasses import replace

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import LayerKind
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import Routing
from xpu_llm.layers.parallel_moe import ParallelMoE
from xpu_llm.layers.per_layer_input import PerLayerInput
from xpu_llm.layers.rope import NO_ROPE
from xpu_llm.spec.families.family import Family, MtpNames, networks
from xpu_llm.spec.families.llama import LLAMA
from xpu_llm.spec.families.reading import dense, entry, is_kind, windowed
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.rope_config import read_local_rope, read_rope


def _gemma2(config: Fields, index: int, attention: Attention) -> Layer:
    cap = config.optional_number("attn_logit_softcapping")
    attention = replace(attention, scale_dim=config.number("query_pre_attn_scalar"), score_cap=cap)
    return Layer(windowed(config, index, attention, index % 2 == 0), dense(config), post_norms=True)


def _gemma3(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qk_norm="heads", scale_dim=config.number("query_pre_attn_scalar"))
    is_local = (index + 1) % config.count("sliding_window_pattern", 6) != 0
    if (attention := windowed(config, index, attention, is_local)).window is not None:
        attention = replace(attention, rope=read_local_rope(config, attention.head_dim))
    return Layer(attention, dense(config), post_norms=True)


def _gemma4_is_local(config: Fields, index: int) -> bool:
    is_last = index == config.count("num_hidden_layers") - 1
    return is_kind(config, index, "sliding_attention", (index + 1) % 6 != 0) and not is_last


def _gemma4_heads(config: Fields, index: int, is_local: bool) -> Fields:
    """A layer's own sizes, as transformers saves them or as the published configs have them."""
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        own = next(
            (layers.section(key) for key in layers.values if key.lstrip("0") == str(index).lstrip("0")), None
        )
        if own and (unknown := own.values.keys() - {"head_dim", "num_key_value_heads"}):
            raise InputError(f"{own.origin}: {min(unknown)} cannot differ between layers.")
        return config.overridden(own.values if own else {})
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config if is_local else config.overridden(sizes)


def _gemma4_shared_layer(config: Fields, index: int, is_local: bool) -> int | None:
    """The last of its kind before those that share."""
    if index < (
        first := config.count("num_hidden_layers") - config.count("num_kv_shared_layers", 0, least=0)
    ):
        return None
    if not (alike := [other for other in range(first) if _gemma4_is_local(config, other) == is_local]):
        raise config.invalid("num_kv_shared_layers", "so few that a layer of each type is left")
    return alike[-1]


def _gemma4(config: Fields, index: int, attention: Attention) -> Layer:
    sizes = _gemma4_heads(config, index, is_local := _gemma4_is_local(config, index))
    head_dim, kv_heads = sizes.count("head_dim"), sizes.count("num_key_value_heads")
    if attention.query_heads % kv_heads:
        raise config.invalid("num_global_key_value_heads", "a divisor of num_attention_heads")
    attention = replace(
        attention,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=(read_local_rope if is_local else read_rope)(config, head_dim),
        window=config.count("sliding_window") if is_local else None,
        qk_norm="heads",
        scale_dim=1,
        value_norm=True,
        values_from_keys=config.flag("attention_k_eq_v", False) and not is_local,
        shared_layer=_gemma4_shared_layer(config, index, is_local),
    )
    is_wide = config.flag("use_double_wide_mlp", False) and not attention.stores
    network: LayerKind = MLP(width := config.count("intermediate_size") * (1 + is_wide))
    if config.flag("enable_moe_block", False):
        hidden, count, active = map(config.count, ("hidden_size", "num_experts", "top_k_experts"))
        if active > count:
            raise config.invalid("top_k_experts", f"at most the number of experts ({count})")
        key = "moe_intermediate_size" if "moe_intermediate_size" in config else "expert_intermediate_size"
        routing = Routing(uses_softmax=True, logit_scale=hidden**-0.5, has_scales=True)
        network = ParallelMoE(
            count, count, active, config.count(key), width, routing=routing, gates_shared=False, hidden=hidden
        )
    per_layer = None
    if own_width := config.count("hidden_size_per_layer_input", 256, least=0):
        vocab_size = config.count("vocab_size_per_layer_input", 262144, least=config.count("vocab_size"))
        per_layer = PerLayerInput(own_width, config.count("num_hidden_layers"), vocab_size)
    return Layer(attention, network, post_norms=True, per_layer_input=per_layer, is_scaled=True)


def _muse_glimmer(config: Fields, index: int, attention: Attention) -> Layer:
    is_local = (config.count("num_hidden_layers") - 1 - index) % 4 != 0
    if (theta := entry(config, "layer_rope_theta", index, attention.rope.theta * is_local)) not in (
        0,
        attention.rope.theta,
    ):
        raise config.invalid("layer_rope_theta", "0 or rope_theta in each layer")
    attention = replace(
        attention,
        rope=attention.rope if theta else NO_ROPE,
        qk_norm="plain",
        output_gate=True,
        scale_dim=attention.head_dim / config.number("qk_scale_factor", 3.87) ** 2,
    )
    return Layer(windowed(config, index, attention, is_local), dense(config), post_norms=True)


def _muse_scales(config: Fields, model: ModelSpec) -> ModelSpec:
    logit_scale, epsilon = config.number("output_multiplier", 26**-0.5), config.number("post_norm_eps", 1e-8)
    return replace(model, norms_embedding=True, logit_scale=logit_scale, post_norm_epsilon=epsilon)


_GEMMA = Family(
    "Gemma",
    LLAMA.layer,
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
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4_MODULES = {
    "router": "router.proj",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "shared_post_norm": "post_feedforward_layernorm_1",
    "experts_post_norm": "post_feedforward_layernorm_2",
    **networks(shared="mlp", expert="experts.{}"),
    "mtp_input": "pre_projection",
    "mtp_norm": "model.norm",
    "mtp_output": "post_projection",
    "mtp_vocabulary": "lm_head",
}
_MUSE = {"hidden_activation": "silu", "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": 2048}

FAMILIES = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": replace(_GEMMA2, architecture="Gemma3", layer=_gemma3, defaults=_GEMMA3),
    "gemma4": replace(
        _GEMMA2,
        architecture="Gemma4",
        layer=_gemma4,
        defaults=_GEMMA3 | {"vocab_size": 262144, "sliding_window": 512, "rope_parameters": _GEMMA4_ROPES},
        modules=_GEMMA2.modules | _GEMMA4_MODULES,
        norms_from_zero=False,
        mtp=MtpNames("model.layers.{own}.", ""),
    ),
    "muse_glimmer": Family(
        "MuseGlimmer",
        _muse_glimmer,
        _MUSE | {"final_logit_softcapping": 20, "num_key_value_heads": 2},
        _GEMMA2.modules | {"output_gate": "self_attn.gate_proj"},
        norms_from_zero=True,
        plain_norms=("final_norm",),
        overflows_float16=True,
        implemented={"attention_bias": [False]},
        amend=_muse_scales,
    ),
}
