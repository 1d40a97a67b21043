"""From flags to a loading engine. `serve` and `LLM` start alike because both come here."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.save_folder import SaveOrder, check_target
from xpu_llm.checkpoint.source import side_files
from xpu_llm.launch import speculation
from xpu_llm.launch.device import is_opencl_on_cpu
from xpu_llm.launch.first_files import FirstFiles
from xpu_llm.launch.placement import Placement, RayPlacement
from xpu_llm.launch.run_config import plain_tokenizer_bytes, read_run_config
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.worker_configs import all_stamps, first_configs, restart_configs
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.reports import report
from xpu_llm.supervisor.supervisor import Supervisor


@dataclass(frozen=True)
class CheckedPlan:
    plan: Plan
    placement: Placement
    summary: list[str]


def checked_plan(args: EngineArgs) -> CheckedPlan:
    """A plan that may start. Weights are downloaded only once a plan fits, and only if it depends on them."""
    reject_described_machine(args)
    described = describe(source := args.weights_source())
    placement = RayPlacement(args) if args.wants_ray else Placement(args)
    model = described.model
    planned = plan(read_run_config(args, model, placement))
    name_idle_flags(args, planned)
    _check(args, planned)
    side_files(source, args.tokenizer_source())
    config = planned.config
    if (draft := speculation.draft_source(args)) and args.load_format != "dummy":
        draft.reject_adapter()
        if not describe(draft).is_final:
            draft.weight_files()
    if not described.is_final:
        source.weight_files()
        model = describe(source).model
    # The files that have arrived may show more than the config did.
    if not described.is_final or draft or plain_tokenizer_bytes(args) != config.plain_tokenizer_bytes:
        _check(args, planned := plan(read_run_config(args, model, placement)))
    if args.low_bit_save_path is not None:
        check_target(_save_order(args), planned.precision, source.folder)
    lines = _verdict(args, planned)
    if not planned.fits:
        print(f"Warning: {lines.pop(0).removeprefix('Refused: ')}", file=sys.stderr)
        print("Starting anyway, as --allow-overcommit asks. The system may kill the server.", file=sys.stderr)
    return CheckedPlan(planned, placement, [*lines, report.capacity(planned), *report.choices(planned)])


def reject_described_machine(args: EngineArgs) -> None:
    if args.host_memory:
        raise InputError("--host-memory describes another machine, for `plan`. To serve, use --memory-limit.")
    if args.card_memory and not is_opencl_on_cpu(args):
        raise InputError("To serve, --card-memory needs --device cpu --backend opencl. A GPU tells its own.")


def name_idle_flags(args: EngineArgs, planned: Plan) -> None:
    if idle := [*args.without_effect(planned.config.traits.runtime), *speculation.without_effect(args)]:
        print(f"These flags have no effect here: {', '.join(idle)}.", file=sys.stderr)


def start_engine(args: EngineArgs, checked: CheckedPlan) -> Supervisor:
    """Downloads what is missing. Call it on a thread that lasts as long as the engine shall."""
    configs = first_configs(args, checked.plan, checked.placement)
    files = FirstFiles(all_stamps(configs))
    files.read()
    next_configs = partial(restart_configs, args, configs, checked.plan, checked.placement, files)
    if args.low_bit_save_path is not None:  # only the first process saves
        configs = [replace(configs[0], save=_save_order(args))]
    engine = Supervisor(checked.placement.executor, configs, next_configs, args.step_timeout)
    engine.start()
    return engine


def _verdict(args: EngineArgs, planned: Plan) -> list[str]:
    return [report.verdict(planned, args.model_name), f"  {report.breakdown(planned.device)}"]


def _check(args: EngineArgs, planned: Plan) -> None:
    lacking = [f"This version does not support {gap}." for gap in report.gaps(planned)]
    # Overcommitting may find more memory, but not more blocks than the user fixed.
    if not planned.fits and not (args.allow_overcommit and planned.holds_its_users):
        way_out = report.way_out(planned, suggestions(planned))
        raise RefusedError("\n".join([*_verdict(args, planned), *way_out, *lacking]))
    if lacking:
        raise InputError("\n".join(lacking))
    if args.low_bit_save_path is not None:
        _check_saving(args, planned)


def _save_order(args: EngineArgs) -> SaveOrder:
    files = side_files(args.weights_source(), args.tokenizer_source())
    return SaveOrder(str(Path(args.low_bit_save_path or "").expanduser()), files, args.overwrite)


def _check_saving(args: EngineArgs, planned: Plan) -> None:
    if planned.config.model.pools:
        raise InputError("--low-bit-save-path saves only models that generate.")
    if args.adapter_as_model:
        raise InputError(
            "--low-bit-save-path would save the base model without its adapter. Merge that first."
        )
    if planned.config.model.stored is not None:
        raise InputError("--low-bit-save-path needs a float model, and this one is low-bit already.")
    if args.weights_source().is_gguf:
        raise InputError("--low-bit-save-path needs a model in safetensors, and this one is a GGUF file.")
    if args.load_format == "dummy":
        raise InputError("--low-bit-save-path would save the random weights of --load-format dummy.")
    if planned.config.precision.low_bit is None:
        raise InputError("--low-bit-save-path needs a format, as in --load-in-low-bit rot4.")
    if planned.limits.parallel.ranks > 1 or args.wants_ray:
        raise InputError("--low-bit-save-path needs one rank on this machine. Use `xpu-llm quantize` first.")
