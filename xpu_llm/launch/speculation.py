"""--speculative-config, with vLLM's keys: what it asks for, and what of that has no effect here."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.cli.parser import nearest, one_of, whole_number
from xpu_llm.launch.sources import source_named
from xpu_llm.quant.format_names import LOW_BIT_NAMES
from xpu_llm.quant.formats import SYM_INT4, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.speculation import DraftSpec, Speculation
from xpu_llm.spec.support import engine_gaps

FLAG = "--speculative-config"
_LOOKUP, _DRAFT_MODEL = "ngram", "draft_model"
_METHODS = {_LOOKUP: _LOOKUP, "[ngram]": _LOOKUP, "ngram_gpu": _LOOKUP, _DRAFT_MODEL: _DRAFT_MODEL}
_NUMBERS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
_TEXTS = ("method", "model", "revision", "quantization")
_MOST_PADDING = 1024  # by which two models with one tokenizer may differ in their vocabularies


@dataclass(frozen=True)
class SpeculativeConfig:
    """Other methods and keys are accepted, so that vLLM's command lines serve the same text."""

    text: str
    method: str
    speculation: Speculation
    model: str | None  # that drafts
    revision: str | None
    quantization: str | None
    other_keys: tuple[str, ...]

    def __str__(self) -> str:
        return self.text


def speculative_config(text: str) -> SpeculativeConfig:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        given = error
    if not isinstance(given, dict):
        cause = f" ({given})" if isinstance(given, Exception) else ""
        raise argparse.ArgumentTypeError(
            f"""It must be a JSON object such as '{{"method": "ngram"}}'{cause}."""
        )
    values = {key: value for key, value in given.items() if value is not None}
    method, model, revision, quantization = (_checked(values, key, str, str) for key in _TEXTS)
    most_drafts, least, most = (_checked(values, key, int, whole_number(1)) for key in _NUMBERS)
    if model in _METHODS and method in (None, _LOOKUP):
        method, model = values.pop("model"), None
    if not (method or model):
        raise argparse.ArgumentTypeError('It needs "method": "ngram", or a "model" to draft with.')
    method = _METHODS.get(name := (method or _DRAFT_MODEL).lower(), name)
    if method == _DRAFT_MODEL and not model:
        raise argparse.ArgumentTypeError('The method draft_model needs a "model".')
    if least and most and least > most:
        raise argparse.ArgumentTypeError(f"prompt_lookup_min {least} is more than prompt_lookup_max {most}.")
    usual = Speculation()
    speculation = Speculation(
        most_drafts or usual.most_drafts,
        least or usual.least_match,
        most or max(least or 0, usual.most_match),
    )
    model = model if method == _DRAFT_MODEL else None
    used = {"method", "num_speculative_tokens", *(_TEXTS if model else _NUMBERS)}
    others = tuple(key for key in values if key not in used)
    return SpeculativeConfig(text, method, speculation, model, revision, quantization, others)


def in_effect(options: argparse.Namespace, model: ModelSpec) -> SpeculativeConfig | None:
    config: SpeculativeConfig | None = options.speculative_config
    return config if config and config.method in _METHODS and not _is_hybrid(model) else None


def without_effect(options: argparse.Namespace, model: ModelSpec) -> Iterator[str]:
    if (config := options.speculative_config) is None:
        return
    if config.method not in _METHODS:
        hint = nearest(config.method, (_LOOKUP, _DRAFT_MODEL))
        yield f"{FLAG} (the methods here are {_LOOKUP} and {_DRAFT_MODEL}, not {config.method}.{hint})"
    elif _is_hybrid(model):
        yield f"{FLAG} (speculation is off, since a hybrid model's recurrent state cannot take back a draft)"
    else:
        for key in config.other_keys:
            hint = "" if key in (*_TEXTS, *_NUMBERS) else nearest(key, (*_TEXTS, *_NUMBERS))
            yield f"{key} in {FLAG}{hint and f' ({hint.strip()})'}"
        if options.async_scheduling:
            yield f"--async-scheduling (with {FLAG})"


def draft_source(options: argparse.Namespace, model: ModelSpec) -> ModelSource | None:
    config = in_effect(options, model)
    return source_named(options, config.model, config.revision) if config and config.model else None


def read_draft(
    options: argparse.Namespace, model: ModelSpec, precision: RequestedPrecision
) -> DraftSpec | None:
    """Its errors cannot reach the reply, so a float draft model is held in few bits unless told otherwise."""
    if (source := draft_source(options, model)) is None:
        return None
    try:
        draft = describe(source).model
        _check_draft(draft, model, source.name)
        low_bit = None
        if draft.stored is None:
            low_bit = one_of(LOW_BIT_NAMES)(options.speculative_config.quantization or SYM_INT4.name)
        wanted = replace(precision, low_bit=low_bit, group_size=None)
        return DraftSpec(draft, wanted.resolve(draft.dtype, draft.stored))
    except (InputError, argparse.ArgumentTypeError) as error:
        raise InputError(f"The draft model of {FLAG}: {error}") from None


def _check_draft(draft: ModelSpec, model: ModelSpec, name: str) -> None:
    if abs(draft.vocab_size - model.vocab_size) > _MOST_PADDING:
        raise InputError(
            f"{name} has a vocabulary of {draft.vocab_size} tokens, and the model {model.vocab_size}. "
            "They must share a tokenizer."
        )
    if _is_hybrid(draft):
        raise InputError(f"{name} has a recurrent state, which cannot take back a draft. Try method ngram.")
    if gap := next(engine_gaps(draft), None):
        raise InputError(f"This version does not support {gap}.")


def _is_hybrid(model: ModelSpec) -> bool:
    return not all(mixer.can_trim_cache for mixer in model.mixers)


def _checked(values: dict[str, Any], key: str, kind: type, parse: Callable[[str], Any]) -> Any:
    if (value := values.get(key)) is None:
        return None
    if type(value) is not kind:
        raise argparse.ArgumentTypeError(
            f"{key} must be {'a string' if kind is str else 'a whole number'}, not {json.dumps(value)}."
        )
    try:
        return parse(str(value))
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{key}: {error}") from None
