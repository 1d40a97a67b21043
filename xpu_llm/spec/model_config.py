"""Turns config.json into a ModelSpec."""

from dataclasses import replace
from pathlib import Path

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.formats import FLOAT_DTYPES
from xpu_llm.spec.model import Attention, ModelSpec, YarnScaling
from xpu_llm.spec.quantization_config import read_float_weights, read_formats
from xpu_llm.spec.rope_config import read_rope
from xpu_llm.spec.saved_model import reject_ipex_llm_model

_MOST_LAYERS = 4096  # far above any model; a mistyped count would otherwise take minutes to plan


def read_model_spec(config_path: Path) -> ModelSpec:
    outer = Fields.read(config_path)
    reject_ipex_llm_model(config_path.parent, outer)
    # Beside a vision tower the text model is nested, but its dtype and quantization may not be.
    text = outer.section("text_config")
    name = _family_name(text if "model_type" in text else outer)
    family = FAMILIES[name]
    config = Fields(family.defaults | outer.values | text.values, outer.origin)

    context = config.count("max_position_embeddings")
    attention = _read_attention(config, context)
    if isinstance(scaling := attention.rope.scaling, YarnScaling):
        context = max(context, int(scaling.original_context * scaling.factor))
    dtype_key = "dtype" if "dtype" in config else "torch_dtype"
    dtype = config.text(dtype_key, "float32").removeprefix("torch.")
    if dtype not in FLOAT_DTYPES:
        raise config.invalid(dtype_key, " or ".join(FLOAT_DTYPES))
    if (layer_count := config.count("num_hidden_layers")) > _MOST_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    quantization = config.section("quantization_config")
    float_weights = read_float_weights(quantization)
    return ModelSpec(
        family=name,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(
            replace(family.layer(config, index, attention), float_weights=float_weights(index))
            for index in range(layer_count)
        ),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        context_length=context,
        dtype=dtype,
        activation=config.text("hidden_act", "silu").replace("swish", "silu"),
        stored=read_formats(quantization) if quantization.values else None,
    )


def _family_name(config: Fields) -> str:
    architectures = config.values.get("architectures") or []
    if not isinstance(architectures, list):
        raise config.invalid("architectures", "a list")
    # The architecture decides where there is one: a classifier has its family's model_type too.
    found = architectures[0] if architectures else config.text("model_type").removesuffix("_text")
    for name, family in FAMILIES.items():
        if found in (
            name,
            f"{family.architecture}ForCausalLM",
            f"{family.architecture}ForConditionalGeneration",
        ):
            return name
    known = ", ".join(f"{family.architecture}ForCausalLM" for family in FAMILIES.values())
    raise InputError(
        f"{config.origin}: the architecture {found} is not supported. "
        f"The planner knows {known}; the server runs the first two."
    )


def _read_attention(config: Fields, context: int) -> Attention:
    query_heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({query_heads})")
    head_dim = config.count("head_dim", config.count("hidden_size") // query_heads)
    if head_dim % 2:
        raise InputError(f"{config.origin}: rotary positions need an even head size, not {head_dim}.")
    bias = config.flag("attention_bias", False)
    rope = read_rope(config, head_dim, context)
    return Attention(query_heads, kv_heads, head_dim, rope, qkv_bias=bias, output_bias=bias)
