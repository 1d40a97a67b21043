"""How each family's layers differ from plain attention and a dense network, by its config keys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.model import Attention, Dense, Experts, Layer, RecurrentState


def _dense(config: Fields) -> Dense:
    return Dense(config.count("intermediate_size"), config.flag("mlp_bias", False))


def _experts(config: Fields, width_key: str) -> Experts:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    if (active := config.count("num_experts_per_tok")) > count:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts ({count})")
    shared_width = config.count("shared_expert_intermediate_size", 0, least=0)
    return Experts(count, count, active, config.count(width_key), shared_width)


def _qwen_experts(config: Fields, index: int) -> Dense | Experts:
    if not isinstance(dense_layers := config.values.get("mlp_only_layers", []), list):
        raise config.invalid("mlp_only_layers", "a list")
    sparse = index not in dense_layers and (index + 1) % config.count("decoder_sparse_step", 1) == 0
    return _experts(config, "moe_intermediate_size") if sparse else _dense(config)


def _is_kind(config: Fields, index: int, kind: str, otherwise: bool) -> bool:
    if (kinds := config.values.get("layer_types")) is None:
        return otherwise
    if not isinstance(kinds, list) or index >= len(kinds):
        raise config.invalid("layer_types", "a list with an entry for each layer")
    return bool(kinds[index] == kind)


def _windowed(config: Fields, index: int, attention: Attention, otherwise: bool) -> Attention:
    if "sliding_window" in config and _is_kind(config, index, "sliding_attention", otherwise):
        return replace(attention, window=config.count("sliding_window"))
    return attention


def _qwen_windowed(config: Fields, index: int, attention: Attention) -> Attention:
    if not config.flag("use_sliding_window", False):
        return attention
    return _windowed(config, index, attention, index >= config.count("max_window_layers", 28, least=0))


def _llama(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(attention, _dense(config))


def _mistral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_windowed(config, index, attention, True), _dense(config))


def _mixtral(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_windowed(config, index, attention, True), _experts(config, "intermediate_size"))


def _qwen2(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, qkv_bias=True, output_bias=False)
    return Layer(_qwen_windowed(config, index, attention), Dense(config.count("intermediate_size")))


def _qwen2_moe(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(replace(attention, qkv_bias=True), _qwen_experts(config, index))


def _qwen3(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_qwen_windowed(config, index, replace(attention, qk_norm=True)), _dense(config))


def _qwen3_moe(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(replace(attention, qk_norm=True), _qwen_experts(config, index))


def _qwen_hybrid(config: Fields, index: int, attention: Attention) -> Layer:
    mixer: Attention | RecurrentState = replace(attention, qk_norm=True, output_gate=True)
    if _is_kind(
        config, index, "linear_attention", (index + 1) % config.count("full_attention_interval", 4) != 0
    ):
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        mixer = RecurrentState(*(config.count(f"linear_{key}") for key in keys))
        if mixer.value_heads % mixer.key_heads:
            raise config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
    return Layer(mixer, _qwen_experts(config, index) if "moe_intermediate_size" in config else _dense(config))


def _gemma2(config: Fields, index: int, attention: Attention) -> Layer:
    return Layer(_windowed(config, index, attention, index % 2 == 0), _dense(config), post_norms=True)


def _gemma3(config: Fields, index: int, attention: Attention) -> Layer:
    local = (index + 1) % config.count("sliding_window_pattern", 6) != 0
    attention = _windowed(config, index, replace(attention, qk_norm=True), local)
    if attention.window is not None:
        rope = replace(attention.rope, theta=config.number("rope_local_base_freq", 10_000), scaling=None)
        attention = replace(attention, rope=rope)
    return Layer(attention, _dense(config), post_norms=True)


@dataclass(frozen=True)
class Family:
    """`defaults` are transformers' own, for keys that published configs leave out."""

    architecture: str
    layer: Callable[[Fields, int, Attention], Layer]
    defaults: dict[str, Any] = field(default_factory=dict)


_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "sliding_window": 4096, "hidden_act": "gelu"}
_GEMMA3 = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}
_QWEN_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25}

# By model_type, less any "_text".
FAMILIES = {
    "llama": Family("Llama", _llama, {"max_position_embeddings": 2048}),
    "qwen2": Family("Qwen2", _qwen2, {"max_position_embeddings": 32768, "sliding_window": 4096}),
    "mistral": Family("Mistral", _mistral),
    "mixtral": Family("Mixtral", _mixtral),
    "granite": Family("Granite", _llama),
    "phi3": Family("Phi3", _mistral),
    "qwen2_moe": Family("Qwen2Moe", _qwen2_moe),
    "qwen3": Family("Qwen3", _qwen3, {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe),
    "qwen3_next": Family("Qwen3Next", _qwen_hybrid, _QWEN_HYBRID),
    "qwen3_5": Family("Qwen3_5", _qwen_hybrid, _QWEN_HYBRID),
    "qwen3_5_moe": Family("Qwen3_5Moe", _qwen_hybrid, _QWEN_HYBRID),
    "gemma": Family("Gemma", _llama, _GEMMA),
    "gemma2": Family("Gemma2", _gemma2, _GEMMA),
    "gemma3": Family("Gemma3", _gemma3, _GEMMA | _GEMMA3 | {"max_position_embeddings": 131072}),
}
