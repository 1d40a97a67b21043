"""xpu-llm plan: does this run fit, what can this machine run, which GPUs would a load need, and how fast."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.hub import HubError
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.popular_models import popular_models
from xpu_llm.cli import plan_display, settings
from xpu_llm.cli.parser import Parser, args_of, argument_type
from xpu_llm.launch import speculation
from xpu_llm.launch.device import chosen_traits
from xpu_llm.launch.placement import PlannedPlacement
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.launch.settings.args import EngineArgs, PlanArgs, ServerArgs
from xpu_llm.launch.settings.checks import whole_number
from xpu_llm.launch.settings.flag import flags_of
from xpu_llm.launch.several import Listed, check_list, planned_together
from xpu_llm.memory import sizing
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import USEFUL_CONTEXT, plan
from xpu_llm.memory.speed import estimate
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.reports import plan_json, report, together_report
from xpu_llm.reports.details import details
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import model_weights

# Left out of the commands that it prints. A key must not end up in a report that people pass around.
_OWN_OPTIONS = ("model", "api_key", "json", "html", "all", "config")


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm plan", description="Works out a run's memory without loading any weights.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the plan as a page with charts")
    parser.add_argument("--all", action="store_true", help="list every GPU that holds the --users")
    tokens = argument_type(whole_number(1))
    parser.add_argument(
        "--context", type=tokens, dest="max_model_len", metavar="TOKENS", help="--max-model-len"
    )
    parser.add_flags(ServerArgs)
    options, listed = settings.read(parser, words)
    if listed:
        return 0 if _judge_list(options, listed) else RefusedError.exit_status
    if lists_gpus := bool(options.users and options.device is None and not options.card_memory):
        options.device, options.backend = "cpu", None  # whatever this machine has is beside the point
    args = args_of(ServerArgs, options)
    if not (lists_gpus or args.model or args.low_bit_model_path):
        return 0 if _find_models(parser, options) else RefusedError.exit_status
    name, config = _read(args)
    fits = _find_gpus(options, config, name) if lists_gpus else _judge(parser, options, config, name)
    return 0 if fits else RefusedError.exit_status


def _read(args: EngineArgs) -> tuple[str, RunConfig]:
    name = args.model_name
    path = Path(name).expanduser()
    is_config = path.is_file() and not (is_gguf(path) or path.suffix.lower() in (".safetensors", ".bin"))
    if is_config and not args.low_bit_model_path:
        model = read_model_spec(path, args.hf_overrides)
        return str(path.parent) if path.name == "config.json" else name, read_run_config(
            args, model, has_files=False
        )
    try:
        model = describe(source := args.weights_source()).model
    except HubError as error:
        known = popular_models(args.hf_overrides).get(name)
        if known is None or args.revision or args.low_bit_model_path:
            raise
        print(f"{error} Planning from the shapes that xpu-llm knows for it.", file=sys.stderr)
        return name, read_run_config(replace(args, model=None), known, has_files=False)
    source.reject_adapter()
    return name, read_run_config(args, model)


def _find_models(parser: Parser, options: Namespace) -> bool:
    args, found = args_of(ServerArgs, options), {}
    if options.html:
        raise InputError("--html draws one model's plan. Name a model.")
    placement = PlannedPlacement(args)
    for name, model in sorted(popular_models().items(), key=lambda pair: -_parameters(pair[1])):
        is_long_enough = model.context_length >= (args.max_model_len or 0)
        has_layers = (
            model.fewest_heads >= args.parallel.tensor and len(model.layers) >= args.parallel.pipeline
        )
        suits = is_long_enough and has_layers and (any(model.experts) or not args.n_cpu_moe)
        suits &= bool(model.named_mtp) or not speculation.asks_for_mtp(args)
        if suits and (
            planned := sizing.in_best_format(read_run_config(args, model, placement, has_files=False))
        ):
            found[name] = planned
    given = list(parser.words_for(options, leave_out={*_OWN_OPTIONS, "load_in_low_bit"}))
    flags = {
        name: [*given, "--load-in-low-bit", str(p.config.precision.low_bit)] for name, p in found.items()
    }
    if options.json:
        entries = [
            {
                "model": name,
                "flags": flags[name],
                "max_model_len": planned.limits.max_model_len,
                "format": planned.precision.name,
                "offloaded_bytes": planned.offloaded_bytes,
                **plan_json.speed_json(estimate(planned)),
            }
            for name, planned in found.items()
        ]
        print(json.dumps({"fits": bool(found), "models": entries}, indent=1))
    else:
        plan_display.show_models(found, flags)
    return bool(found)


def _parameters(model: ModelSpec) -> int:
    weights = model_weights(model, RequestedPrecision().resolve(model.dtype, None))
    return sum(weight.held_rows * weight.columns for weight in weights)


def _judge(parser: Parser, options: Namespace, config: RunConfig, name: str) -> bool:
    planned = plan(config)
    found = [] if planned.fits else suggestions(planned)
    lines = details(planned, found, _serve_command(parser, options, planned, name))
    if idle := list(speculation.without_effect(args_of(ServerArgs, options))):
        lines += ["", f"Without effect: {', '.join(idle)}."]
    _write_page(options, planned, name, lines)
    if options.json:
        print(json.dumps(plan_json.as_json(planned, found), indent=1))
    else:
        plan_display.show_plan(planned, name, lines)
    return planned.fits


def _judge_list(options: Namespace, listed: Sequence[Listed]) -> bool:
    if options.html:
        raise InputError("--html draws one model's plan, and this file lists models.")
    check_list(listed)
    together, names = planned_together(listed, lambda one: _read(one.args)[1]), [one.name for one in listed]
    refused = together.refused
    if options.json:
        print(json.dumps(together_report.as_json(together, names), indent=1))
    elif not refused:
        print("Fits.", *together_report.summary(together, names), sep="\n")
    for index in () if options.json else refused:
        print(f"{listed[index].place}:", *together_report.refusal(together, index, names[index]), sep="\n")
    return not refused


def _find_gpus(options: Namespace, config: RunConfig, name: str) -> bool:
    context = config.limits.max_model_len or min(USEFUL_CONTEXT, config.model.context_length)
    config = replace(config, limits=replace(config.limits, max_model_len=context))
    found = sizing.options(config, partial(chosen_traits, EngineArgs()))
    if found and options.html:
        first = plan(sizing.recommended(found).plan.config)
        _write_page(options, first, name, details(first, [], None))
    if options.json:
        entries = [
            {
                "device": option.device,
                "count": option.plan.limits.parallel.ranks,
                "format": option.plan.precision.name,
                "flags": option.flags,
                "peak_bytes": option.plan.device.peak_bytes,
                "budget_bytes": option.plan.budget.device_bytes,
                "offloaded_bytes": option.plan.offloaded_bytes,
                **plan_json.speed_json(estimate(option.plan)),
            }
            for option in found
        ]
        best = entries[found.index(sizing.recommended(found))] if found else None
        load = {"fits": bool(found), "users": options.users, "context": context}
        print(json.dumps(load | {"recommendation": best, "options": entries}, indent=1))
    else:
        plan_display.show_options(found, name, options.users, context, options.all)
    return bool(found)


def _serve_command(parser: Parser, options: Namespace, planned: Plan, name: str) -> str:
    gpu = planned.config.budget.gpu
    device = ["--device", gpu.kind if gpu else "cpu"] if gpu or options.device else []
    if planned.config.budget.are_gpus_listed:
        names = [gpu.catalogue_name for gpu in planned.config.budget.gpus]
        stages = ["--pipeline-parallel-size", str(planned.limits.parallel.pipeline)]
        device = ["--device", ",".join(map(str, names))] if all(names) else [*device, *stages]
    left_out = {*_OWN_OPTIONS, "device", *flags_of(PlanArgs)}
    given = parser.words_for(options, leave_out=left_out | (set() if "cpu" in device else {"card_memory"}))
    return shlex.join(["xpu-llm", "serve", "--model", name, *device, *given, *report.chosen_flags(planned)])


def _write_page(options: Namespace, planned: Plan, name: str, lines: list[str]) -> None:
    if options.html is not None:
        from xpu_llm.reports.page import page  # its template engine is slow to import

        try:
            Path(options.html).expanduser().write_text(page(planned, name, lines), "utf-8", errors="replace")
        except OSError as error:
            raise InputError(f"Cannot write --html {options.html}: {error.strerror}.") from None
