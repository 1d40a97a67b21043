"""From a plan to what each rank's process is told."""

import json
import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.adapter import ADAPTER_WEIGHTS_FILE
from xpu_llm.checkpoint.description import overrides_for
from xpu_llm.checkpoint.mtp import find_mtp
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stamps import Stamp
from xpu_llm.checkpoint.vision import find_vision
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import MtpConfig, VisionConfig, WorkerConfig
from xpu_llm.launch.adapters import adapter_sources
from xpu_llm.launch.device import backend_name
from xpu_llm.launch.first_files import FirstFiles
from xpu_llm.launch.placement import Placement
from xpu_llm.launch.sample_tokens import sample_tokens, tokenized_sample
from xpu_llm.launch.settings.args import WEIGHTS_CACHE_GIB, EngineArgs
from xpu_llm.launch.speculation import draft_source, in_effect, mtp_source
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.replanning import plan_restart
from xpu_llm.reports import report
from xpu_llm.spec.devices import GpuUse
from xpu_llm.spec.model import ModelSpec

_COLLECTIVES_VARIABLE = "XPU_LLM_COLLECTIVES"
_COLLECTIVES = ("auto", "gloo", "xccl", "ccl", "nccl")

_log = logging.getLogger(__name__)


def first_configs(
    args: EngineArgs, planned: Plan, placement: Placement, on_demand: bool = False
) -> list[WorkerConfig]:
    """Downloads what is missing. A model that is loaded `on_demand` caches whatever it converts."""
    if (collectives := os.environ.get(_COLLECTIVES_VARIABLE, "").lower() or "auto") not in _COLLECTIVES:
        raise InputError(
            f"{_COLLECTIVES_VARIABLE} must be one of {', '.join(_COLLECTIVES)}, not {collectives!r}."
        )
    model, is_dummy = planned.config.model, args.load_format == "dummy"
    files, speculative = (
        file_fields(args.weights_source(), model, is_dummy),
        None if model.pools else in_effect(args),
    )
    mtp, mtp_stamps = _mtp_config(args, planned)
    vision, vision_stamps = _vision_config(args, model)
    files["stamps"] |= mtp_stamps | vision_stamps
    adapters = []
    for adapter, (_, source) in zip(model.adapters, adapter_sources(args), strict=True):
        adapters.append((adapter, path := str(source.require(ADAPTER_WEIGHTS_FILE).absolute())))
        files["stamps"][path] = source.stamps[path]
    drafted = planned.config.draft
    rounds_rotated = planned.precision.has_rotated and model.takes_low_bit
    tokens: list[int] = []
    cache_gib = WEIGHTS_CACHE_GIB if args.weights_cache_size is None else args.weights_cache_size
    if not is_dummy and (rounds_rotated or (drafted and drafted.precision.has_rotated)):
        tokenizer = partial(Tokenizer, args.tokenizer_source(), None, args.trust_remote_code)
        tokens = (
            sample_tokens(files["config_path"], files["stamps"], tokenizer)
            if cache_gib
            else tokenized_sample(tokenizer())
        )
    first, *others = (
        WorkerConfig(
            **files,
            mtp=mtp,
            vision=vision,
            pools=model.pools,
            adapters=tuple(adapters),
            sample_tokens=tokens,
            backend=backend_name(args, planned.config.budget.gpu),
            precision=planned.precision,
            limits=planned.limits,
            reuse_prefixes=args.enable_prefix_caching and not model.encoder,
            overlap=args.async_scheduling
            and rank == 0
            and planned.limits.parallel.pipeline == 1
            and not speculative,
            gpu_use=_gpu_use(args, planned, rank),
            environment={
                **planned.config.traits.environment,
                **placement.environment(planned.config.budget, rank),
            },
            rank=rank,
            collectives=collectives,
            weights_cache_bytes=int(cache_gib * GIB),
            caches_all_formats=on_demand or args.weights_cache_size is not None,
        )
        for rank in range(planned.limits.parallel.ranks)
    )
    if speculative:
        if (small := draft_source(args)) and (draft := planned.config.draft):
            files, limits = file_fields(small, draft.model, is_dummy), draft.limits(planned.limits)
            first.draft = replace(
                first, **files, precision=draft.precision, limits=limits, adapters=(), vision=None
            )
        first.speculation = speculative
    return [first, *others]


def restart_configs(
    args: EngineArgs, configs: Sequence[WorkerConfig], first: Plan, placement: Placement, files: FirstFiles
) -> list[WorkerConfig]:
    name, stamps = args.model_name, files.stamps_now(configs[0].stamps)
    now = placement.later_budget(first.config.budget)
    planned = plan_restart(first, now, placement.executor.holds_second_tier)
    if not (planned.fits or args.allow_overcommit):
        raise RefusedError(f"Out of memory: too little is free now. {report.verdict(planned, name)}")
    if planned.limits != first.limits:
        lines = report.verdict(planned, name), report.capacity(planned)
        _log.warning("Less memory is free now, so the run is planned again. %s %s", *lines)
    mtp = configs[0].mtp if planned.config.model.mtp_layers else None
    again = [
        replace(
            config,
            stamps=stamps,
            limits=planned.limits,
            gpu_use=_gpu_use(args, planned, config.rank),
            mtp=mtp,
        )
        for config in configs
    ]
    if (small := again[0].draft) and (draft := planned.config.draft):
        limits, stamps = draft.limits(planned.limits), files.stamps_now(small.stamps)
        again[0].draft = replace(small, stamps=stamps, limits=limits, gpu_use=again[0].gpu_use)
    return again


def all_stamps(configs: Sequence[WorkerConfig]) -> dict[str, Stamp]:
    """With the draft model's."""
    return configs[0].stamps | (draft.stamps if (draft := configs[0].draft) else {})


def file_fields(source: ModelSource, model: ModelSpec, is_dummy: bool = False) -> dict[str, Any]:
    """Those of a WorkerConfig that say what to load."""
    config = source.config_file()
    files = [] if is_dummy else source.weight_files()
    config_path, *weight_paths = paths = [str(path.absolute()) for path in (config, *files)]
    return {
        "config_path": config_path,
        "weight_paths": weight_paths or None,
        "overrides": json.dumps(overrides_for(source, model)),
        "stamps": {path: source.stamps[path] for path in paths},
    }


def _mtp_config(args: EngineArgs, planned: Plan) -> tuple[MtpConfig | None, dict[str, Stamp]]:
    if not (model := planned.config.model).mtp_layers:
        return None, {}
    found = find_mtp(source := mtp_source(args), model.without_mtp)
    if found is None or (found.filenames is None and args.load_format != "dummy"):
        raise source.lacks("weights of an MTP head")
    files = [*source.gguf_files(), *map(source.require, found.filenames or ())]
    files = [] if args.load_format == "dummy" else files
    config_path, *weight_paths = paths = [str(path.absolute()) for path in (source.config_file(), *files)]
    overrides, is_optional = json.dumps(dict(source.overrides)), planned.config.may_draft
    config = MtpConfig(config_path, weight_paths or None, overrides, found.packed, is_optional)
    return config, {path: source.stamps[path] for path in paths}


def _vision_config(args: EngineArgs, model: ModelSpec) -> tuple[VisionConfig | None, dict[str, Stamp]]:
    if model.vision is None:
        return None, {}
    if (found := find_vision(source := args.weights_source(), model.bare, args.mmproj)) is None:
        raise source.lacks("weights of its vision tower. --language-model-only serves it without")
    described, held = found.files(source)
    paths = None if held is None else [str(path.absolute()) for path in held]
    return VisionConfig(model.vision, str(described.absolute()), paths, args.mmproj is None), found.stamps(
        source
    )


def _gpu_use(args: EngineArgs, planned: Plan, rank: int) -> GpuUse | None:
    budget = planned.config.budget.of_rank(rank, planned.limits.parallel.ranks)
    if budget.gpu is None:
        return None
    used_bytes = planned.host.peak_bytes if budget.is_one_memory else planned.of_rank(rank).peak_bytes
    planned_bytes, spare_bytes = planned.allocator_bytes(rank), max(0, budget.device_bytes - used_bytes)
    return GpuUse(budget.gpu, planned_bytes, planned_bytes + spare_bytes, not args.enforce_eager, rank=rank)
