"""Turns config.json into a ModelSpec. A family says only how it differs from the common keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import FLOAT_DTYPES
from xpu_llm.spec.model import Attention, Dense, Layer, ModelSpec, YarnScaling
from xpu_llm.spec.rope_config import read_rope


def _llama_layer(config: Fields, index: int, attention: Attention, dense: Dense) -> Layer:
    bias = config.flag("attention_bias", False)
    return Layer(
        replace(attention, qkv_bias=bias, output_bias=bias),
        replace(dense, bias=config.flag("mlp_bias", False)),
    )


def _qwen2_layer(config: Fields, index: int, attention: Attention, dense: Dense) -> Layer:
    window = None
    if config.flag("use_sliding_window", False):
        windowed = index >= config.count("max_window_layers", 28, least=0)
        if (kinds := config.values.get("layer_types")) is not None:
            if not isinstance(kinds, list) or index >= len(kinds):
                raise config.invalid("layer_types", "a list with an entry for each layer")
            windowed = kinds[index] == "sliding_attention"
        window = config.count("sliding_window", 4096) if windowed else None
    return Layer(replace(attention, qkv_bias=True, window=window), dense)


@dataclass(frozen=True)
class Family:
    architecture: str
    default_context: int
    layer: Callable[[Fields, int, Attention, Dense], Layer]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", 2048, _llama_layer),
    "qwen2": Family("Qwen2ForCausalLM", 32768, _qwen2_layer),
}


def read_model_spec(config_path: Path) -> ModelSpec:
    config = Fields.read(config_path)
    name = _family_name(config)
    family = FAMILIES[name]
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "unknown")
        raise InputError(
            f"{config.origin}: this checkpoint is already quantized ({method}), which is not supported. "
            "Use its float32, bfloat16 or float16 original with --load-in-low-bit."
        )
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.invalid("hidden_act", '"silu"')

    context = config.count("max_position_embeddings", family.default_context)
    attention = _read_attention(config, context)
    if isinstance(scaling := attention.rope.scaling, YarnScaling):
        context = max(context, int(scaling.original_context * scaling.factor))
    dense = Dense(config.count("intermediate_size"))
    dtype_key = "dtype" if "dtype" in config else "torch_dtype"
    dtype = config.text(dtype_key, "float32").removeprefix("torch.")
    if dtype not in FLOAT_DTYPES:
        raise config.invalid(dtype_key, " or ".join(FLOAT_DTYPES))
    return ModelSpec(
        family=name,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(
            family.layer(config, i, attention, dense) for i in range(config.count("num_hidden_layers"))
        ),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        context_length=context,
        dtype=dtype,
    )


def _family_name(config: Fields) -> str:
    architectures = config.values.get("architectures") or []
    if not isinstance(architectures, list):
        raise config.invalid("architectures", "a list")
    for name, family in FAMILIES.items():
        # The architecture decides where there is one: a classifier has its family's model_type too.
        if family.architecture in architectures if architectures else config.text("model_type") == name:
            return name
    found = architectures[0] if architectures else config.text("model_type")
    supported = ", ".join(family.architecture for family in FAMILIES.values())
    raise InputError(f"{config.origin}: the architecture {found} is not supported. Supported: {supported}.")


def _read_attention(config: Fields, context: int) -> Attention:
    query_heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({query_heads})")
    head_dim = config.count("head_dim", config.count("hidden_size") // query_heads)
    if head_dim % 2:
        raise InputError(f"{config.origin}: rotary positions need an even head size, not {head_dim}.")
    return Attention(query_heads, kv_heads, head_dim, read_rope(config, head_dim, context))
