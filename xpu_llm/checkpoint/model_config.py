"""Turns config.json into a ModelSpec."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import MODELOPT_FILE
from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.quantized.config import read_quantization
from xpu_llm.checkpoint.saved_model import reject_ipex_llm_model
from xpu_llm.checkpoint.stored_layout import as_configured
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.rope import YarnScaling
from xpu_llm.quant.formats import FLOAT_DTYPES
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.families.family import Family
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.mtp import as_mtp_layer
from xpu_llm.spec.rope_config import read_rope
from xpu_llm.spec.support import LACKING, SERVED

_MOST_LAYERS = 4096  # far above any model; a mistyped count would otherwise take minutes to plan
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
}
_OFF_IF_NULL = {
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "q_lora_rank",
    "attention_chunk_size",
    "block_ffn_dim_multiplier",
}
MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_POOLING_KINDS = ("Model", "ForSequenceClassification", "ForMaskedLM")
_TIED = "tie_word_embeddings"


def read_model_spec(config_path: Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    """From a config.json or a GGUF file."""
    if is_gguf(config_path):
        from xpu_llm.checkpoint.gguf.config import read_gguf_spec  # which builds on this module

        return read_gguf_spec(config_path, overrides)
    outer = read_config(config_path, overrides)
    reject_ipex_llm_model(config_path.parent, outer)
    return model_spec(outer)


def read_config(path: Path, overrides: Mapping[str, Any] | None) -> Fields:
    """Older versions of ModelOpt describe their work in a file of their own."""
    config = Fields.read(path)
    if (beside := path.with_name(MODELOPT_FILE)).is_file() and not quantization_config(config).values:
        described = Fields.read(beside).section("quantization").values
        if described.get("quant_algo"):
            config = config.overridden({"quantization_config": described | {"quant_method": "modelopt"}})
    return config.overridden(overrides or {})


def model_spec(outer: Fields) -> ModelSpec:
    model, quantization = float_model_spec(outer), quantization_config(outer)
    return as_configured(model, read_quantization(quantization)) if quantization.values else model


def quantization_config(outer: Fields) -> Fields:
    text = outer.section("text_config")
    return Fields(outer.values | text.values, outer.origin).section("quantization_config")


def float_model_spec(outer: Fields) -> ModelSpec:
    # Beside a vision tower the text model is nested, but its dtype and quantization may not be.
    text = outer.section("text_config")
    # transformers builds a nested model by its type. SmolVLM's names an architecture that does not exist.
    nested = str(text.values.get("model_type")).removesuffix("_text")
    name = nested if nested in FAMILIES else _family_name(text if "model_type" in text else outer)
    family = FAMILIES[name]
    turned_off = dict.fromkeys((outer.nulls | text.nulls) & _OFF_IF_NULL)
    config = Fields(family.defaults | turned_off | outer.values | text.values, outer.origin)
    config = Fields(config.values | family.translate(config), outer.origin)

    context = config.count("max_position_embeddings")
    attention = _read_attention(config)
    if isinstance(scaling := attention.rope.scaling, YarnScaling):
        context = max(context, int(scaling.original_context * scaling.factor))
    dtype_key = "dtype" if "dtype" in config else "torch_dtype"
    dtype = config.text(dtype_key, "float32").removeprefix("torch.")
    if dtype not in FLOAT_DTYPES:
        raise config.invalid(dtype_key, " or ".join(FLOAT_DTYPES))
    if (layer_count := config.count("num_hidden_layers")) > _MOST_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    hidden_size = config.count("hidden_size")
    # Where the two levels of a config disagree, either may be a stray default. Then the checkpoint decides.
    ties = {fields.flag(_TIED, False) for fields in (outer, text) if _TIED in fields}
    model = ModelSpec(
        family=name,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(family.layer(config, index, attention) for index in range(layer_count)),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag(_TIED, False) and len(ties) < 2,
        context_length=context,
        dtype=dtype,
        activation=_ACTIVATIONS.get(_activation_name(config, name)[1], "silu"),
        embedding_scale=hidden_size**0.5 if family.scales_embedding else 1,
        logit_cap=config.optional_number("final_logit_softcapping"),
        head_may_be_embedding=len(ties) == 2,
        unsupported=tuple(_unsupported(config, name)),
        pools=_architecture(outer).endswith(_POOLING_KINDS),
        named_mtp=_named_mtp(config, family, attention),
    )
    return family.amend(config, model)


def _named_mtp(config: Fields, family: Family, attention: Attention) -> tuple[Layer, ...]:
    """Of several, only the first is used, for every draft token. A faulty one leaves the model whole."""
    with suppress(InputError):
        if family.mtp_keys is not None and any(config.count(key, 0, least=0) for key in MTP_KEYS):
            layer = family.layer(Fields(config.values | dict(family.mtp_keys), config.origin), 0, attention)
            return (as_mtp_layer(layer, config.count("hidden_size")),)
    return ()


def _activation_name(config: Fields, family: str) -> tuple[str, str]:
    """Its key and its value."""
    key = "hidden_activation" if "hidden_activation" in FAMILIES[family].defaults else "hidden_act"
    name = config.text(key, "silu")
    # Gemma 1's configs say gelu, and mean its approximation.
    return key, "gelu_pytorch_tanh" if (family, name) == ("gemma", "gelu") else name


def _unsupported(config: Fields, family: str) -> Iterator[str]:
    key, name = _activation_name(config, family)
    has_state = "linear_conv_kernel_dim" in config
    if name not in (known := [n for n, kind in _ACTIVATIONS.items() if kind == "silu" or not has_state]):
        yield f"{key} {name} (supported: {', '.join(known)})"
    if _ACTIVATIONS.get(gate := config.text("output_gate_type", "silu")) != "silu":
        yield f"output_gate_type {gate} (supported: silu, swish)"
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        yield "use_bidirectional_attention"
    if "index_topk" in config:
        yield LACKING["deepseek_v32"]
    for key, known_values in FAMILIES[family].implemented.items():
        if key in config and config.values[key] not in known_values:
            supported = json.dumps(known_values[0]) if known_values else "null"
            yield f"{key} {json.dumps(config.values[key])} (supported: {supported})"


def _architecture(config: Fields) -> str:
    if not isinstance(architectures := config.values.get("architectures") or [""], list):
        raise config.invalid("architectures", "a list")
    return str(architectures[0])


def _family_name(config: Fields) -> str:
    # The architecture decides where there is one: a model for another task has its family's model_type too.
    found = _architecture(config) or config.text("model_type").removesuffix("_text")
    for name, family in FAMILIES.items():
        if found in (
            name,
            f"{family.architecture}ForCausalLM",
            f"{family.architecture}ForConditionalGeneration",
            *(family.architecture + kind for kind in _POOLING_KINDS if family.may_pool),
        ):
            return name
    lacking = LACKING.get(str(config.values.get("model_type")))
    cause = f"This version lacks {lacking}" if lacking else f"Supported: {SERVED}"
    raise InputError(f"{config.origin}: the architecture {found} is not supported. {cause}.")


def _read_attention(config: Fields) -> Attention:
    query_heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({query_heads})")
    head_dim = config.count("head_dim", config.count("hidden_size") // query_heads)
    if head_dim % 2:
        raise InputError(f"{config.origin}: rotary positions need an even head size, not {head_dim}.")
    bias = config.flag("attention_bias", False)
    rope = read_rope(config, head_dim)
    return Attention(query_heads, kv_heads, head_dim, rope, qkv_bias=bias, output_bias=bias)
