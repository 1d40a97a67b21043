"""The files that Ollama stores, whose settings and tensor names can differ from llama.cpp's.

The differences are those that Ollama lists in llama/compat/README.md.
"""

import re
from collections.abc import Sequence
from typing import Any

_Values = dict[str, Any]
_ARCHITECTURE, _PRE = "general.architecture", "tokenizer.ggml.pre"
_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl", "glm4moelite": "deepseek2"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_FOR_IMAGES_AND_SOUND = re.compile(r"(vision|audio|mm)[._]|image_token|spatial_merge|(rope\.)?mrope_")
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
# By Ollama's architecture, for files that name none or "default".
_SPLITTINGS = {
    "gptoss": "gpt-4o",
    "glm4moelite": "glm4",
    "lfm2": "lfm2",
    "mistral3": "tekken",
    **dict.fromkeys(("qwen25vl", "qwen3vl", "qwen3vlmoe"), "qwen2"),
}
_GEMMA3_LONG_CONTEXT = 131072
# Ollama keeps a template of its own kind beside the file.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for message in messages[1 if system else 0:] %}"
    "{% if message.role not in ('user', 'assistant') %}"
    "{{ raise_exception('Only users and the model speak.') }}"
    "{% endif %}<start_of_turn>{{ 'user' if message.role == 'user' else 'model' }}{{ '\\n' }}"
    "{{ system if loop.first }}{{ message.content | trim }}<end_of_turn>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def as_in_llama_cpp(values: _Values, tensors: Sequence[str]) -> tuple[_Values, dict[str, str]]:
    """The settings, and new names for some tensors."""
    if not isinstance(theirs := values.get(_ARCHITECTURE), str):
        return values, {}
    name, prefix = _ARCHITECTURES.get(theirs, theirs), f"{theirs}."
    found = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    own = {_KEYS[key]: value for key, value in found.items() if key in _KEYS}
    own |= {
        key: value for key, value in found.items() if not (key in _KEYS or _FOR_IMAGES_AND_SOUND.match(key))
    }
    others = {key: value for key, value in values.items() if not key.startswith(prefix)} | {
        _ARCHITECTURE: name
    }
    if theirs in _SPLITTINGS and others.get(_PRE, "default") in ("default", ""):
        others[_PRE] = _SPLITTINGS[theirs]
    if theirs == "gemma3" and _is_ollamas_gemma3(values, found, own, tensors):
        own = _gemma3_defaults(own) | own
        others.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    elif theirs == "gemma4" and others.get("tokenizer.ggml.model") == "llama":
        others["tokenizer.ggml.model"] = "gemma4"
    elif theirs == "gptoss":
        own.setdefault("rope.scaling.type", "yarn")
    renamed = {tensor: _tensor_name(theirs, tensor) for tensor in tensors}
    return others | {f"{name}.{key}": value for key, value in own.items()}, renamed


def _is_ollamas_gemma3(values: _Values, found: _Values, own: _Values, tensors: Sequence[str]) -> bool:
    return (
        found.keys() != own.keys()
        or "attention.layer_norm_rms_epsilon" not in own
        or any(f"tokenizer.ggml.add_{kind}_token" in values for kind in ("padding", "unknown"))
        or any(tensor.startswith(("v.", "mm.")) for tensor in tensors)
    )


def _gemma3_defaults(own: _Values) -> _Values:
    """All but the smallest model scale their positions, which its files leave out."""
    defaults: _Values = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if isinstance(context := own.get("context_length"), int) and context >= _GEMMA3_LONG_CONTEXT:
        defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return defaults


def _tensor_name(architecture: str, name: str) -> str:
    if architecture == "lfm2" and name == "output_norm.weight":
        return "token_embd_norm.weight"
    if (found := re.fullmatch(r"(blk\.\d+\.)(.*)", name)) is None:
        return name
    if architecture == "gptoss" and found[2] == "ffn_norm.weight":
        return f"{found[1]}post_attention_norm.weight"
    return found[1] + _TENSORS.get(found[2], found[2])
