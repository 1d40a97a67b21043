"""Qwen, from 2 on."""

from dataclasses import replace

from xpu_llm.base.config_file import Fields
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import MoE
from xpu_llm.spec.families.family import Family, MtpNames
from xpu_llm.spec.families.reading import dense, experts, is_kind, listed, qwen_windowed


def _qwen_experts(config: Fields, index: int) -> MLP | MoE:
    dense_layers = listed(config, "mlp_only_layers")
    sparse = index not in dense_layers and (index + 1) % config.count("decoder_sparse_step", 1) == 0
    renormalizes = config.flag("norm_topk_prob", False)
    return experts(config, "moe_intermediate_size", renormalizes) if sparse else dense(config)


def _is_late(config: Fields, index: int) -> bool:
    return index >= config.count("max_window_layers", 28, least=0)


def _qwen2(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qkv_bias=True, output_bias=False)
    attention = qwen_windowed(config, index, attention, _is_late(config, index))
    return Layer(attention, MLP(config.count("intermediate_size")))


def _qwen2_moe(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qkv_bias=config.flag("qkv_bias", True), output_bias=False)
    attention = qwen_windowed(config, index, attention, index % 2 == 0 and not _is_late(config, index))
    return Layer(attention, _qwen_experts(config, index))


def _qwen3(config: Fields, index: int, attention: Attention) -> Layer:
    attention = qwen_windowed(config, index, replace(attention, qk_norm="heads"), _is_late(config, index))
    return Layer(attention, dense(config))


def _qwen3_moe(config: Fields, index: int, attention: Attention) -> Layer:
    attention = qwen_windowed(config, index, replace(attention, qk_norm="heads"), True)
    return Layer(attention, _qwen_experts(config, index))


def _hybrid_mixer(config: Fields, index: int, attention: Attention) -> Attention | GatedDeltaNet:
    is_between = (index + 1) % config.count("full_attention_interval", 4) != 0
    if not is_kind(config, index, "linear_attention", is_between):
        return replace(attention, qk_norm="heads", output_gate=True)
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
    return Layer(_hybrid_mixer(config, index, attention), dense(config))


def _qwen3_5_moe(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_hybrid_mixer(config, index, attention), experts(config, "moe_intermediate_size"))


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN3_VL = {"head_dim": 128, "rope_theta": 500_000, "norm_topk_prob": True}
_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True}
_MTP_MODULES = {
    "mtp_embedding_norm": "pre_fc_norm_embedding",
    "mtp_hidden_norm": "pre_fc_norm_hidden",
    "mtp_input": "fc",
    "mtp_norm": "norm",
}
_QWEN3_5 = Family(
    "Qwen3_5",
    _qwen3_5,
    _HYBRID,
    _MTP_MODULES,
    norms_from_zero=True,
    implemented={"attn_output_gate": [True]},
    mtp=MtpNames("mtp.layers.{own}.", "mtp."),
    mtp_keys={"layer_types": ["full_attention"], "mlp_only_layers": [], "decoder_sparse_step": 1},
)
_QWEN3_NEXT_MODULES = {
    **dict.fromkeys(("state_query", "state_key", "state_value", "state_gate"), "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(("write", "decay"), "linear_attn.in_proj_ba"),
}

FAMILIES = {
    "qwen2": Family("Qwen2", _qwen2, _QWEN),
    "qwen2_moe": Family("Qwen2Moe", _qwen2_moe, _QWEN),
    "qwen2_vl": Family("Qwen2VL", _qwen2, _QWEN | {"rope_theta": 1e6}),
    "qwen2_5_vl": Family("Qwen2_5_VL", _qwen2, _QWEN | {"rope_theta": 1e6}),
    "qwen3": Family("Qwen3", _qwen3, _QWEN | {"head_dim": 128}, may_pool=True),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe, _QWEN),
    "qwen3_vl": Family("Qwen3VL", _qwen3, _QWEN3_VL),
    "qwen3_vl_moe": Family("Qwen3VLMoe", _qwen3_moe, _QWEN3_VL | {"head_dim": None}),
    "qwen3_next": replace(
        _QWEN3_5,
        architecture="Qwen3Next",
        layer=_qwen3_next,
        defaults=_HYBRID | {"num_nextn_predict_layers": 1},  # its config names none, and its files have one
        modules=_MTP_MODULES | _QWEN3_NEXT_MODULES,
        implemented={},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, architecture="Qwen3_5Moe", layer=_qwen3_5_moe),
}
