"""What --speculative-config comes to for a model, and what of it has no effect."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.mtp import FoundMtp, find_mtp, is_assistant
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.settings.checks import nearest, one_of
from xpu_llm.launch.settings.speculative_config import (
    DRAFT_MODEL,
    METHODS,
    MTP,
    NONE,
    NUMBER_KEYS,
    TEXT_KEYS,
    SpeculativeConfig,
)
from xpu_llm.layers.layer import Layer
from xpu_llm.memory.plan import RunConfig
from xpu_llm.quant.format_names import LOW_BIT_NAMES
from xpu_llm.quant.formats import SYM_INT4, RequestedPrecision
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.speculation import DraftSpec, Speculation
from xpu_llm.spec.support import engine_gaps

FLAG = "--speculative-config"
_MOST_PADDING = 1024  # by which two models with one tokenizer may differ in their vocabularies


def in_effect(args: EngineArgs) -> Speculation | None:
    if (config := _asked(args)) is None:
        return None if args.async_scheduling else Speculation()
    if config.method == MTP and args.parallel.pipeline > 1:
        return replace(config.speculation, looks_up=True)
    return None if config.method == NONE else config.speculation


def without_effect(args: EngineArgs) -> Iterator[str]:
    if (config := args.speculative_config) is None:
        return
    if config.method not in METHODS:
        hint = nearest(config.method, METHODS)
        yield f"{FLAG} (the methods here are {', '.join(METHODS)}, not {config.method}.{hint})"
        return
    for key in config.other_keys:
        hint = "" if key in (*TEXT_KEYS, *NUMBER_KEYS) else nearest(key, (*TEXT_KEYS, *NUMBER_KEYS))
        yield f"{key} in {FLAG}{hint and f' ({hint.strip()})'}"
    if config.method == MTP and args.parallel.pipeline > 1:
        yield f"{MTP} in {FLAG} (with several stages, drafts are looked up instead)"
    if args.async_scheduling and config.method != NONE:
        yield f"--async-scheduling (with {FLAG})"


def with_speculation(config: RunConfig, args: EngineArgs, has_files: bool) -> RunConfig:
    """What a flag asks for must fit. The default takes only what there is room for."""
    if in_effect(args) is None or config.model.pools:
        return config
    model = config.model
    draft, layers = _read_draft(args, model, config.precision), _mtp_layers(args, model, has_files)
    if draft or (layers and asks_for_mtp(args)):
        limits = replace(config.limits, takes_drafts=True)
        return replace(config, model=replace(model, mtp_layers=layers), limits=limits, draft=draft)
    return replace(config, may_draft=True, optional_mtp=layers)


def asks_for_mtp(args: EngineArgs) -> bool:
    return _method(args) == MTP


def draft_source(args: EngineArgs) -> ModelSource | None:
    return _named_source(args) if _method(args) == DRAFT_MODEL else None


def mtp_source(args: EngineArgs) -> ModelSource:
    return _named_source(args) or args.weights_source()


def _asked(args: EngineArgs) -> SpeculativeConfig | None:
    config = args.speculative_config
    return config if config and config.method in METHODS else None


def _named_source(args: EngineArgs) -> ModelSource | None:
    config = _asked(args)
    return args.source(config.model, config.revision) if config and config.model else None


def _method(args: EngineArgs) -> str | None:
    """As in vLLM, naming Gemma 4's drafter is enough."""
    if (config := _asked(args)) is None:
        return None
    with suppress(InputError):  # which reading it as a draft model reports
        if config.method == DRAFT_MODEL and (source := _named_source(args)) and is_assistant(source):
            return MTP
    return config.method


def _mtp_layers(args: EngineArgs, model: ModelSpec, has_files: bool) -> tuple[Layer, ...]:
    method, named = _method(args), _named_source(args)
    if method not in (None, MTP) or args.parallel.pipeline > 1:
        return ()
    if method is None:
        with suppress(InputError):  # a faulty head leaves the model whole
            has_own = has_files and FAMILIES[model.family].mtp_keys is not None
            found = find_mtp(args.weights_source(), model) if has_own else None
            if found and found.filenames is not None and args.load_format != "dummy":
                return found.layers
        return ()
    try:
        found = find_mtp(mtp_source(args), model) if named or has_files else FoundMtp(model.named_mtp, None)
    except InputError as error:
        raise InputError(f"The MTP head that {FLAG} asks for cannot be used: {error}") from None
    if not (found and found.layers):
        cause = "has none"
        if model.named_mtp and not named:
            cause = 'holds none, though its config names one. Give the original\'s name as "model"'
        elif model.family == "gemma4" and not named:
            cause = 'has its own in another checkpoint. Give that, whose name ends in -assistant, as "model"'
        name = named.name if named else args.model or args.low_bit_model_path or "the model"
        raise InputError(f"{FLAG} asks for an MTP head, and {name} {cause}.")
    return found.layers


def _read_draft(args: EngineArgs, model: ModelSpec, precision: RequestedPrecision) -> DraftSpec | None:
    """Its errors cannot reach the reply, so a float draft model is held in few bits unless told otherwise."""
    if (source := draft_source(args)) is None:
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
    if gap := next(engine_gaps(draft), None):
        raise InputError(f"This version does not support {gap}.")
