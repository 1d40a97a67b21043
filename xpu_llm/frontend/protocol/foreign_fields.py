"""Request fields of OpenAI, Anthropic, vLLM, llama-server and Ollama that are not declared here.

One that would change the reply is obeyed under our name for it, or refused. None is dropped.
"""

from collections.abc import Container
from typing import Any

from xpu_llm.frontend.protocol.body import give, without_nulls

_OTHER_NAMES = {
    "max_tokens": ("n_predict", "num_predict", "max_output_tokens", "max_new_tokens"),
    "n": ("n_cmpl",),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences",),
}
_ALL_THE_CONTEXT = 1 << 30
_OFF: tuple[object, ...] = (False, "", [], {})  # False equals 0
# With the values at which each does nothing. Some clients send them all with every request.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI and Anthropic
    **dict.fromkeys(("suffix", "echo", "audio", "tools", "functions", "mcp_servers", "container"), _OFF),
    **dict.fromkeys(("web_search_options", "moderation"), ()),
    **dict.fromkeys(("instructions", "previous_response_id", "previous_input_messages"), _OFF),
    "modalities": (["text"], []),
    "function_call": ("none", "auto"),
    # vLLM
    **dict.fromkeys(("bad_words", "allowed_token_ids", "logits_processors", "logprob_token_ids"), _OFF),
    **dict.fromkeys(("use_beam_search", "prompt_embeds", "chat_template", "documents"), _OFF),
    **dict.fromkeys(("repetition_detection", "watermarking", "vllm_xargs", "kv_transfer_params"), _OFF),
    **dict.fromkeys(("return_tokens_as_token_ids", "structural_tag", "guided_whitespace_pattern"), _OFF),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens"), ()),
    "thinking_token_budget": (-1,),
    # llama-server
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), _OFF),
    **dict.fromkeys(("samplers", "lora", "n_indent", "n_probs", "post_sampling_probs"), _OFF),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers", "preserved_tokens", "response_fields"), _OFF),
    **dict.fromkeys(("adaptive_target", "t_max_predict_ms", "t_max_prompt_ms"), (-1, 0)),
    **dict.fromkeys(("typical_p", "tfs_z", "cfg_scale"), (1,)),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "reasoning_budget_message": _OFF,
    # Ollama, and transformers' servers
    **dict.fromkeys(("images", "system", "template", "context", "no_repeat_ngram_size"), _OFF),
    "num_beams": (1,),
}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def under_our_names(values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(options := values.pop("options", None), dict):  # Ollama's
        for name, value in without_nulls(options).items():
            give(values, name, value, f"options.{name}")
    for name, others in _OTHER_NAMES.items():
        for other in others:
            value = values.pop(other, None)
            give(
                values, name, _ALL_THE_CONTEXT if name == "max_tokens" and value in (-1, -2) else value, other
            )
    if "max_completion_tokens" in values:
        values["max_tokens"] = values.pop("max_completion_tokens")
    if values.get("seed") == -1:  # as in vLLM and llama-server
        del values["seed"]
    return values


def refuse_unsupported(values: dict[str, Any], declared: Container[str]) -> None:
    neutral = _UNSUPPORTED | {"best_of": (1, values.get("n"))}
    if any(values.get(name, off) != off for name, off in _PENALTIES.items()):
        neutral["penalize_newline"] = (True,)
    if "messages" in declared:
        neutral["raw"] = _OFF
    if "none" in (values.get("tool_choice"), values.get("function_call")):
        del neutral["tools"], neutral["functions"]
    asked = [name for name in neutral if name in values and values[name] not in neutral[name]]
    if asked := [name for name in asked if name not in declared]:
        raise ValueError(f"this server does not support {', '.join(asked)}")
