"""transformers' `generate`, with ipex-llm's ways to draft, and on native layers where a call allows it."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from xpu_llm.base.errors import InputError
from xpu_llm.lowbit.layers import never_compiled
from xpu_llm.lowbit.native_layers import NativeLayers, runs_natively
from xpu_llm.lowbit.timing import timed

_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
# These need transformers' own cache, or what lies between the layers.
_MODULE_BY_MODULE = (
    *_CACHE_NAMES,
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "assistant_model",
    "assistant_early_exit",
    "custom_generate",
    "penalty_alpha",
    "dola_layers",
    "token_healing",
)
# Drafting would pass over a stop, show draft tokens to the caller's code, or be refused by transformers.
_NOT_WITH_A_DRAFT = (
    "stopping_criteria",
    "stop_strings",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "guidance_scale",
    "watermarking_config",
    "prefill_chunk_size",
)


class _Ledger(DynamicCache):
    """Stands for the native cache. It holds a 1 for each token and a 0 for padding, which transformers
    counts and crops as it would keys."""

    native: NativeLayers | None = None

    def as_real_cache(self, config: Any) -> DynamicCache:
        real = DynamicCache(config=config)
        if self.native is not None:
            kept = self.layers[0].keys[:, 0, :, 0].long()  # type: ignore[union-attr,index]
            places = torch.arange(len(kept))[:, None], (kept.cumsum(1) - 1).clamp(min=0)
            for layer in range(config.num_hidden_layers):
                keys, values = (part[places].transpose(1, 2) for part in self.native.keys_and_values(layer))
                real.update(keys, values, layer)
        return real


class NativeDecoder:
    """For the base model of a causal LM. It leaves to transformers every call but `generate`'s own."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = next((name for name in _CACHE_NAMES if isinstance(kwargs.get(name), _Ledger)), None)
        if name is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self._run_natively(name, kwargs)

    @never_compiled
    def _run_natively(self: Any, name: str, kwargs: dict[str, Any]) -> Any:
        ledger, hidden = kwargs[name], kwargs.get("inputs_embeds")
        hidden = self.embed_tokens(kwargs["input_ids"]) if hidden is None else hidden
        (sequences, length, _), past = hidden.shape, ledger.get_seq_length()
        kept = torch.ones(sequences, length, dtype=torch.float32)
        if length > 1 and (mask := kwargs.get("attention_mask")) is not None:
            kept[:, :-1] = mask[:, past : past + length - 1]  # the last one's state is read in any case
        places = ledger.update(kept[:, None, :, None], kept[:, None, :, None], 0)[0][:, 0, :, 0].cumsum(1)
        if (position_ids := kwargs.get("position_ids")) is None:
            position_ids = torch.arange(past, past + length)[None]
        angles = [part.chunk(2, dim=-1)[0] for part in self.rotary_emb(kept, position_ids)]
        chosen = kept.nonzero(as_tuple=True)
        ledger.native = ledger.native or NativeLayers(self, sequences, hidden.dtype)
        states = torch.zeros_like(hidden)
        states[chosen] = ledger.native.run(
            hidden[chosen],
            torch.cat(angles, dim=-1).expand(sequences, -1, -1)[chosen],
            chosen[0].tolist(),
            (places[:, past:][chosen].long() - 1).tolist(),
        )
        return BaseModelOutputWithPast(last_hidden_state=states, **{name: ledger})


class Generating:
    draft_model: Any = None
    # Of the latest call, as in ipex-llm. The times are in seconds.
    n_token_generated = 0
    first_token_time = e2e_time_without_first = 0.0

    def generate(self: Any, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
        """`lookahead` drafts so many tokens from earlier text. The other arguments are transformers'."""
        names = (
            "inputs",
            "generation_config",
            "logits_processor",
            "stopping_criteria",
            "prefix_allowed_tokens_fn",
            "synced_gpus",
            "assistant_model",
        )
        given = dict(zip(names, args, strict=False)) | kwargs

        def setting(name: str) -> Any:
            configs = (given.get("generation_config"), self.generation_config)
            values = (given.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        if lookahead:
            _ask_for_lookup(lookahead, setting, kwargs)
        is_native = (
            isinstance(self.base_model, NativeDecoder)
            and _suits_native(setting)
            and runs_natively(self.base_model)
        )
        if self.draft_model is not None and not (lookahead or setting("prompt_lookup_num_tokens")):
            _ask_for_draft(self.draft_model, is_native, setting, kwargs)
        if not is_native:
            return self._generate_timed(args, kwargs)
        name = next(name for name in _CACHE_NAMES if name in inspect.signature(self.forward).parameters)
        if (ledger := kwargs.get(name)) is None:
            ledger = _Ledger()
        result = self._generate_timed(args, kwargs | {name: ledger})
        # An assistant's cache only comes back for its next draft tokens.
        if not (isinstance(result, Tensor) or setting("is_assistant")):
            result[name] = ledger.as_real_cache(self.config)
        return result

    def _generate_timed(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, timing = timed(self, super().generate, args, kwargs)  # type: ignore[misc]
        self.n_token_generated, self.first_token_time = timing.tokens, timing.first_token
        self.e2e_time_without_first = timing.total - timing.first_token
        return result


def _first_asked(names: tuple[str, ...], setting: Callable[[str], Any]) -> str | None:
    def is_asked(value: object) -> bool:
        return not (value is None or value is False or isinstance(value, _Ledger))

    return next((name for name in names if is_asked(setting(name))), None)


def _suits_native(setting: Callable[[str], Any]) -> bool:
    is_asked = _first_asked(_MODULE_BY_MODULE, setting) is not None
    return not is_asked and setting("use_cache") is not False and setting("num_beams") in (None, 1)


def _obstacle_to_drafting(setting: Callable[[str], Any]) -> str | None:
    prompts = [value for value in map(setting, ("inputs", "input_ids")) if value is not None]
    obstacles = {
        "inputs_embeds": setting("inputs_embeds") is not None,
        "a batch": any(len(prompt) > 1 for prompt in prompts)
        or setting("num_return_sequences") not in (None, 1),
        "beams": setting("num_beams") not in (None, 1),
        "use_cache=False": setting("use_cache") is False,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _ask_for_lookup(lookahead: object, setting: Callable[[str], Any], kwargs: dict[str, Any]) -> None:
    if type(lookahead) is not int or lookahead < 0:
        raise InputError(f"lookahead must be a number of tokens, not {lookahead!r}.")
    if obstacle := _obstacle_to_drafting(setting):
        warnings.warn(f"lookahead has no effect with {obstacle}.", stacklevel=3)
        kwargs.pop("max_matching_ngram_size", None)
    else:
        kwargs["prompt_lookup_num_tokens"] = lookahead


def _ask_for_draft(
    draft: Any, is_native: bool, setting: Callable[[str], Any], kwargs: dict[str, Any]
) -> None:
    obstacle = _obstacle_to_drafting(setting) or _first_asked(_NOT_WITH_A_DRAFT + _MODULE_BY_MODULE, setting)
    if obstacle or not is_native:
        warnings.warn(
            f"speculative has no effect with {obstacle or 'a gpu or a changed layer'}.", stacklevel=3
        )
    else:
        kwargs["assistant_model"] = draft
