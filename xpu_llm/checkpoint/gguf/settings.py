"""Turns the settings of a GGUF file's architecture into the keys of transformers' config."""

import math
from collections.abc import Callable
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import GgufFile

Config = dict[str, Any]

# Any other setting that nothing reads might change the arithmetic, and is refused.
_WITHOUT_EFFECT = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.dimension_sections",  # they differ only for images
    "attention.layer_norm_epsilon",  # all norms here are RMS norms
    "tensor_data_layout",
)
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "nextn_predict_layers": 0,
    "rope.scaling.factor": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism."  # such weights need their inputs rotated too
ROPE_TENSORS = {
    "llama": ("rope_freqs.weight",),
    "phi3": ("rope_factors_short.weight", "rope_factors_long.weight"),
}
_MOST_LAYERS = 4096


class _Settings(Fields):
    """Those of the file's architecture, without its prefix. It notes which have been read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        prefix, values = f"{architecture}.", file.settings.values
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        super().__init__(own, f"{file.path} ({architecture})")
        self.file, self.architecture, self.unread = file, architecture, set(own)

    def _get(self, key: str, default: Any) -> Any:
        self.unread.discard(key)
        return super()._get(key, default)

    def flags(self, key: str, length: int) -> list[bool] | None:
        """None unless it is a list."""
        if not isinstance(self.values.get(key), list):
            return None
        if len(values := self._get(key, None)) < length:
            raise self.invalid(key, "a list with an entry for each layer")
        return list(map(bool, values[:length]))


def architecture_of(file: GgufFile) -> str:
    if (name := file.settings.text("general.architecture")) not in _ARCHITECTURES:
        raise InputError(
            f"{file.path}: the architecture {name} is not supported. Supported: {', '.join(_ARCHITECTURES)}."
        )
    return name


def shape_config(file: GgufFile) -> Config:
    """All but the model's dtype and its special tokens."""
    settings = _Settings(file, architecture_of(file))
    config = _common(settings)
    config |= _ARCHITECTURES[settings.architecture](settings, config)
    unknown = [
        f"{settings.architecture}.{key}"
        for key in sorted(settings.unread)
        if key not in _WITHOUT_EFFECT and settings.values[key] != _NEUTRAL_VALUES.get(key)
    ]
    if unknown := unknown + [key for key in file.settings.values if key.startswith(_ROTATED_WEIGHTS)]:
        value = file.settings.values[unknown[0]]
        raise InputError(f"{file.path}: the setting {unknown[0]} = {value!s:.60} is not supported.")
    return config


def _common(settings: _Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    if settings.count("attention.value_length", head_dim) != head_dim:
        raise settings.invalid("attention.value_length", f"the keys' length ({head_dim})")
    if (layers := settings.count("block_count")) > _MOST_LAYERS:
        raise settings.invalid("block_count", f"at most {_MOST_LAYERS}")
    return {
        "vocab_size": _vocab_size(settings),
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in settings.file,
    }


def _vocab_size(settings: _Settings) -> int:
    rows = settings.file.tensor("token_embd.weight").shape[0]
    counts = {"vocab_size": settings.count("vocab_size", rows)}
    if tokens := settings.file.token_lists.get("tokenizer.ggml.tokens"):
        counts["tokenizer.ggml.tokens"] = tokens.length
    for key, count in counts.items():
        if count != rows:
            raise InputError(f"{settings.origin}: token_embd.weight has {rows} rows, but {key} says {count}.")
    return rows


def _rope(settings: _Settings, config: Config, may_be_partial: bool = False) -> Config:
    head_dim = config["head_dim"]
    width = settings.count("rope.dimension_count", head_dim)
    if width > head_dim or (width < head_dim and not may_be_partial):
        raise settings.invalid("rope.dimension_count", f"the head size ({head_dim})")
    rope: Config = {"rope_theta": settings.number("rope.freq_base", 10_000)}
    if may_be_partial:
        share = width / head_dim  # its readers multiply and round down
        rope["partial_rotary_factor"] = share if int(head_dim * share) == width else math.nextafter(share, 1)
    names = ROPE_TENSORS.get(settings.architecture, ())
    if any(name in settings.file for name in names):
        return rope | _frequency_factors(settings, names, width, config["max_position_embeddings"])
    return rope | _scaling(settings, config["max_position_embeddings"])


def _frequency_factors(settings: _Settings, names: tuple[str, ...], width: int, context: int) -> Config:
    """Of Llama 3's scaling a file keeps only the result, which is longrope with one set of factors."""
    if settings.text("rope.scaling.type", "none") not in ("none", "longrope"):
        raise settings.invalid("rope.scaling.type", f"none beside {names[0]}")
    short, long = (settings.file.floats(name, width // 2) for name in (names[0], names[-1]))
    original = settings.count("rope.scaling.original_context_length") if len(names) > 1 else context
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
    }


def _scaling(settings: _Settings, context: int) -> Config:
    kind = settings.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise settings.invalid("rope.scaling.type", "none, linear or yarn")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or not settings.values.get(key):  # a factor of 0 means none too
        settings.unread.discard(key)
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": kind, "factor": settings.number(key)}
    return {
        "rope_type": kind,
        "factor": settings.number(key),
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length", context),
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
    }


def _dense(settings: _Settings, config: Config, model_type: str, may_be_partial: bool = False) -> Config:
    return {
        "model_type": model_type,
        "intermediate_size": settings.count("feed_forward_length"),
        "rope_parameters": _rope(settings, config, may_be_partial),
    }


def _has_attention_bias(settings: _Settings) -> bool:
    return any(f"blk.0.attn_{part}.bias" in settings.file for part in ("q", "qkv"))


def _llama(settings: _Settings, config: Config) -> Config:
    if experts := settings.count("expert_count", 0, least=0):
        return _dense(settings, config, "mixtral") | {
            "num_local_experts": experts,
            "num_experts_per_tok": settings.count("expert_used_count"),
        }
    return _dense(settings, config, "llama") | {
        "attention_bias": _has_attention_bias(settings),
        "mlp_bias": "blk.0.ffn_down.bias" in settings.file,
    }


def _qwen2(settings: _Settings, config: Config) -> Config:
    return _dense(settings, config, "qwen2")


def _qwen3(settings: _Settings, config: Config) -> Config:
    return _dense(settings, config, "qwen3") | {"attention_bias": _has_attention_bias(settings)}


def _experts(settings: _Settings, has_shared: bool) -> Config:
    """Older files lack the widths."""
    width = settings.file.tensor("blk.0.ffn_down_exps.weight").shape[-1]
    config = {
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count("expert_feed_forward_length", width),
    }
    if has_shared:
        width = settings.file.tensor("blk.0.ffn_down_shexp.weight").shape[-1]
        config["shared_expert_intermediate_size"] = settings.count("expert_shared_feed_forward_length", width)
    return config


def _qwen2_moe(settings: _Settings, config: Config) -> Config:
    own = {"qkv_bias": _has_attention_bias(settings), "norm_topk_prob": False}
    return _dense(settings, config, "qwen2_moe") | _experts(settings, True) | own


def _qwen3_moe(settings: _Settings, config: Config) -> Config:
    own = {"model_type": "qwen3_moe", "norm_topk_prob": True}
    return _qwen3(settings, config) | _experts(settings, False) | own


def _phi3(settings: _Settings, config: Config) -> Config:
    context = config["max_position_embeddings"]
    return _dense(settings, config, "phi3", may_be_partial=True) | {
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length", context),
    }


def _gemma(settings: _Settings, config: Config) -> Config:
    return _dense(settings, config, "gemma")


def _layer_types(settings: _Settings, layers: int, kind: str, list_key: str, period: int) -> list[str]:
    """Without a list, each period ends with a layer of full attention."""
    flags = settings.flags(list_key, layers) or [(index + 1) % period != 0 for index in range(layers)]
    return [kind if flag else "full_attention" for flag in flags]


def _later_gemma(settings: _Settings, config: Config, window: int, period: int, layers_of_27b: int) -> Config:
    layers, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    if not isinstance(settings.values.get(key), list):
        period = settings.count(key, period)
    window = settings.count("attention.sliding_window", window, least=0)
    # The file lacks the queries' scale. The 27B models have one of their own, and are known by their depth.
    is_27b = layers == layers_of_27b
    scale_dim = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {
        "query_pre_attn_scalar": scale_dim,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(settings, layers, "sliding_attention", key, period if window else 1),
    }


def _gemma2(settings: _Settings, config: Config) -> Config:
    return {
        **_dense(settings, config, "gemma2"),
        **_later_gemma(settings, config, window=4096, period=2, layers_of_27b=46),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30),
    }


def _gemma3(settings: _Settings, config: Config) -> Config:
    dense = _dense(settings, config, "gemma3_text")
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10_000)}
    return {
        **dense,
        **_later_gemma(settings, config, window=0, period=6, layers_of_27b=62),
        "rope_parameters": {"full_attention": dense["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


def _hybrid(settings: _Settings, config: Config, model_type: str) -> Config:
    # The last blocks may only draft tokens.
    layers = config["num_hidden_layers"] - settings.count("nextn_predict_layers", 0, least=0)
    period, heads = settings.count("full_attention_interval", 4), settings.count("ssm.time_step_rank")
    hybrid = {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "layer_types": _layer_types(
            settings, layers, "linear_attention", "attention.recurrent_layers", period
        ),
        "rope_parameters": _rope(settings, config, may_be_partial=True),
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
    }
    if model_type == "qwen3_5_text":
        return hybrid | {"intermediate_size": settings.count("feed_forward_length")}
    settings.unread.discard("feed_forward_length")  # every layer has experts
    return hybrid | _experts(settings, True)


_ARCHITECTURES: dict[str, Callable[[_Settings, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda settings, config: _hybrid(settings, config, "qwen3_next"),
    "qwen35": lambda settings, config: _hybrid(settings, config, "qwen3_5_text"),
    "qwen35moe": lambda settings, config: _hybrid(settings, config, "qwen3_5_moe_text"),
    "phi3": _phi3,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
}
