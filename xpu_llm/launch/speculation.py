"""What --speculative-config comes to for a model, and what of it has no effect."""

from collections.abc import Iterator
from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.launch.args import EngineArgs
from xpu_llm.launch.checks import nearest, one_of
from xpu_llm.launch.speculative_config import (
    DRAFT_METHODS,
    DRAFT_MODEL,
    LOOKUP,
    NUMBER_KEYS,
    TEXT_KEYS,
    SpeculativeConfig,
)
from xpu_llm.quant.format_names import LOW_BIT_NAMES
from xpu_llm.quant.formats import SYM_INT4, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.speculation import DraftSpec
from xpu_llm.spec.support import engine_gaps

FLAG = "--speculative-config"
_MOST_PADDING = 1024  # by which two models with one tokenizer may differ in their vocabularies


def in_effect(args: EngineArgs, model: ModelSpec) -> SpeculativeConfig | None:
    config = args.speculative_config
    return config if config and config.method in DRAFT_METHODS and not _is_hybrid(model) else None


def without_effect(args: EngineArgs, model: ModelSpec) -> Iterator[str]:
    if (config := args.speculative_config) is None:
        return
    if config.method not in DRAFT_METHODS:
        hint = nearest(config.method, (LOOKUP, DRAFT_MODEL))
        yield f"{FLAG} (the methods here are {LOOKUP} and {DRAFT_MODEL}, not {config.method}.{hint})"
    elif _is_hybrid(model):
        yield f"{FLAG} (speculation is off, since a hybrid model's recurrent state cannot take back a draft)"
    else:
        for key in config.other_keys:
            hint = "" if key in (*TEXT_KEYS, *NUMBER_KEYS) else nearest(key, (*TEXT_KEYS, *NUMBER_KEYS))
            yield f"{key} in {FLAG}{hint and f' ({hint.strip()})'}"
        if args.async_scheduling:
            yield f"--async-scheduling (with {FLAG})"


def draft_source(args: EngineArgs, model: ModelSpec) -> ModelSource | None:
    config = in_effect(args, model)
    return args.source(config.model, config.revision) if config and config.model else None


def read_draft(args: EngineArgs, model: ModelSpec, precision: RequestedPrecision) -> DraftSpec | None:
    """Its errors cannot reach the reply, so a float draft model is held in few bits unless told otherwise."""
    if (source := draft_source(args, model)) is None:
        return None
    try:
        draft = describe(source).model
        _check_draft(draft, model, source.name)
        low_bit, config = None, args.speculative_config
        if draft.stored is None:
            low_bit = one_of(LOW_BIT_NAMES)((config and config.quantization) or SYM_INT4.name)
        wanted = replace(precision, low_bit=low_bit, group_size=None)
        return DraftSpec(draft, wanted.resolve(draft.dtype, draft.stored))
    except InputError as error:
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
