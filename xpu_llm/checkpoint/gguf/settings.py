"""Reads the settings that GGUF's architectures share, as the keys of transformers' config."""

import math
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
    "n_deepstack_layers",  # for images
    "rope.freq_base_swa",  # only Gemma's differs
)
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.mscale": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism."  # such weights need their inputs rotated too
FREQUENCIES = "rope_freqs.weight"
ROPE_TENSORS = {
    **dict.fromkeys(("llama", "llama4", "mistral3", "granite", "smollm3", "gemma4"), (FREQUENCIES,)),
    "phi3": ("rope_factors_short.weight", "rope_factors_long.weight"),
}
_MOST_LAYERS = 4096
_SOFTMAX, _SIGMOID = 1, 2


class Settings(Fields):
    """Those of the file's architecture, without its prefix. It notes which have been read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        prefix, values = f"{architecture}.", file.settings.values
        own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        super().__init__(own, f"{file.path} ({architecture})")
        self.file, self.architecture, self.unread = file, architecture, set(own)

    def _get(self, key: str, default: Any) -> Any:
        self.unread.discard(key)
        return super()._get(key, default)

    def per_layer(self, key: str, layers: int) -> list[int]:
        """Of a number that may differ between layers, and be 0 in some."""
        if not isinstance(values := self._get(key, None), list):
            return [self.count(key, least=0)] * layers
        if len(values) < layers or not all(type(value) is int and 0 <= value < 1 << 31 for value in values):
            raise self.invalid(key, "a list with a whole number for each layer")
        return values[:layers]

    def skip(self, *keys: str) -> None:
        """They repeat what others or the tensors say."""
        self.unread.difference_update(keys)

    def has_tensor(self, name: str) -> bool:
        """In any layer."""
        return any(tensor.partition(".")[2].partition(".")[2] == name for tensor in self.file.tensors)

    def width(self, name: str) -> int:
        """The columns of the first such tensor. Older files lack some widths, or err in them."""
        found = (full for layer in range(_MOST_LAYERS) if (full := f"blk.{layer}.{name}.weight") in self.file)
        return self.file.tensor(next(found, f"blk.0.{name}.weight")).shape[-1]

    def reject_unread(self) -> None:
        unknown = [
            f"{self.architecture}.{key}"
            for key in sorted(self.unread)
            if key not in _WITHOUT_EFFECT and self.values[key] != _NEUTRAL_VALUES.get(key)
        ]
        values = self.file.settings.values
        if unknown := unknown + [key for key in values if key.startswith(_ROTATED_WEIGHTS)]:
            raise InputError(
                f"{self.file.path}: the setting {unknown[0]} = {values[unknown[0]]!s:.60} is not supported."
            )

    def flags(self, key: str, length: int) -> list[bool] | None:
        """None unless it is a list."""
        if not isinstance(self.values.get(key), list):
            return None
        if len(values := self._get(key, None)) < length:
            raise self.invalid(key, "a list with an entry for each layer")
        return list(map(bool, values[:length]))


def common(settings: Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    if (
        settings.count("attention.value_length", head_dim) != head_dim
        and "attention.kv_lora_rank" not in settings
    ):
        raise settings.invalid("attention.value_length", f"the keys' length ({head_dim})")
    if (blocks := settings.count("block_count")) > _MOST_LAYERS:
        raise settings.invalid("block_count", f"at most {_MOST_LAYERS}")
    if (layers := blocks - settings.count("nextn_predict_layers", 0, least=0)) < 1:  # those only draft tokens
        raise settings.invalid("nextn_predict_layers", "less than block_count")
    has_kv_heads, epsilon = "attention.head_count_kv" in settings, "attention.layer_norm_rms_epsilon"
    if epsilon not in settings and "attention.layer_norm_epsilon" in settings:
        epsilon = "attention.layer_norm_epsilon"
    return {
        "vocab_size": _vocab_size(settings),
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(settings.per_layer("attention.head_count_kv", layers))
        if has_kv_heads
        else heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number(epsilon),
        "tie_word_embeddings": "output.weight" not in settings.file,
    }


def _vocab_size(settings: Settings) -> int:
    rows = settings.file.tensor("token_embd.weight").shape[0]
    counts = {"vocab_size": settings.count("vocab_size", rows)}
    if tokens := settings.file.token_lists.get("tokenizer.ggml.tokens"):
        # Ollama's Gemma 3 lists tokens for images after the last row.
        counts["tokenizer.ggml.tokens"] = (
            min(tokens.length, rows) if settings.architecture == "gemma3" else tokens.length
        )
    for key, count in counts.items():
        if count != rows:
            raise InputError(f"{settings.origin}: token_embd.weight has {rows} rows, but {key} says {count}.")
    return rows


def rope_parameters(settings: Settings, config: Config, may_be_partial: bool = False) -> Config:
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


def _frequency_factors(settings: Settings, names: tuple[str, ...], width: int, context: int) -> Config:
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


def _scaling(settings: Settings, context: int) -> Config:
    kind = settings.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise settings.invalid("rope.scaling.type", "none, linear or yarn")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or not settings.values.get(key):  # a factor of 0 means none too
        settings.skip(key, "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
        return {"rope_type": "default"}
    if kind == "linear":
        settings.skip("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
        return {"rope_type": kind, "factor": settings.number(key)}
    return {
        "rope_type": kind,
        "factor": settings.number(key),
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length", context),
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", settings.architecture != "gpt-oss"),
    }


def dense(settings: Settings, config: Config, model_type: str, may_be_partial: bool = False) -> Config:
    return {
        "model_type": model_type,
        "intermediate_size": settings.count("feed_forward_length"),
        "rope_parameters": rope_parameters(settings, config, may_be_partial),
    }


def has_attention_bias(settings: Settings) -> bool:
    return any(f"blk.0.attn_{part}.bias" in settings.file for part in ("q", "qkv"))


def layer_types(settings: Settings, layers: int, kind: str, list_key: str, period: int) -> list[str]:
    """Without a list, each period ends with a layer of full attention."""
    flags = settings.flags(list_key, layers) or [(index + 1) % period != 0 for index in range(layers)]
    return [kind if flag else "full_attention" for flag in flags]


def experts(settings: Settings, has_shared: bool = False) -> Config:
    config = {
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count(
            "expert_feed_forward_length", settings.width("ffn_down_exps")
        ),
    }
    if has_shared:
        width = settings.count("expert_shared_feed_forward_length", settings.width("ffn_down_shexp"))
        config["shared_expert_intermediate_size"] = width
    return config


def local_experts(settings: Settings) -> Config:
    """Under Mixtral's keys."""
    found = experts(settings)
    settings.skip("feed_forward_length")
    return {
        "num_local_experts": found["num_experts"],
        "num_experts_per_tok": found["num_experts_per_tok"],
        "intermediate_size": found["moe_intermediate_size"],
    }


def sigmoid_routing(settings: Settings, renormalizes: bool = False) -> Config:
    """DeepSeek-V3's. Not every file names it, but only it has offsets."""
    usual = _SIGMOID if settings.has_tensor("exp_probs_b.bias") else _SOFTMAX
    if (function := settings.count("expert_gating_func", usual, least=0) or usual) != _SIGMOID:
        raise InputError(
            f"{settings.origin}: expert_gating_func {function} is not supported. Only 2, a sigmoid, is."
        )
    return {
        "n_group": settings.count("expert_group_count", 1, least=0) or 1,
        "topk_group": settings.count("expert_group_used_count", 1, least=0) or 1,
        "routed_scaling_factor": settings.number("expert_weights_scale", 1),
        "norm_topk_prob": settings.flag("expert_weights_norm", renormalizes),
    }
