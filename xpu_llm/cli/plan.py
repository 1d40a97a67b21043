"""xpu-llm plan: does this run fit, which GPUs would a load need, and roughly how fast would it be."""

import json
import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.cli import plan_display
from xpu_llm.cli.parser import Parser, args_of, argument_type
from xpu_llm.launch import speculation
from xpu_llm.launch.args import EngineArgs, PlanArgs, ServerArgs
from xpu_llm.launch.checks import whole_number
from xpu_llm.launch.device import chosen_traits
from xpu_llm.launch.flag import flags_of
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.memory import report, sizing
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import plan
from xpu_llm.memory.speed import tokens_per_second
from xpu_llm.memory.suggestions import Suggestion, suggestions

_USUAL_CONTEXT = 8192  # for --users without --context


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm plan", description="Works out a run's memory without loading any weights.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the plan as a page with charts")
    tokens = argument_type(whole_number(1))
    parser.add_argument(
        "--context", type=tokens, dest="max_model_len", metavar="TOKENS", help="--max-model-len"
    )
    parser.add_flags(ServerArgs)
    options = parser.parse(words)
    if lists_gpus := bool(options.users and options.device is None and not options.card_memory):
        options.device, options.backend = "cpu", None  # whatever this machine has is beside the point
    name = (args := args_of(ServerArgs, options)).model_name
    path = Path(name).expanduser()
    is_config = path.is_file() and not (is_gguf(path) or path.suffix.lower() in (".safetensors", ".bin"))
    if is_config and not options.low_bit_model_path:
        model = read_model_spec(path, options.hf_overrides)
    else:
        model = describe(source := args.weights_source()).model
        source.reject_adapter()
    config = read_run_config(args, model)
    if is_config and path.name == "config.json":
        name = str(path.parent)
    fits = _find_gpus(options, config, name) if lists_gpus else _judge(parser, options, config, name)
    return 0 if fits else RefusedError.exit_status


def _judge(parser: Parser, options: Namespace, config: RunConfig, name: str) -> bool:
    planned = plan(config)
    found = [] if planned.fits else suggestions(planned)
    details = _details(planned, found, _serve_command(parser, options, planned, name))
    if idle := list(speculation.without_effect(args_of(ServerArgs, options), config.model)):
        details += ["", f"Without effect: {', '.join(idle)}."]
    _write_page(options, planned, name, details)
    if options.json:
        print(json.dumps(report.as_json(planned, found), indent=1))
    else:
        plan_display.show_plan(planned, name, details)
    return planned.fits


def _find_gpus(options: Namespace, config: RunConfig, name: str) -> bool:
    context = config.limits.max_model_len or min(_USUAL_CONTEXT, config.model.context_length)
    config = replace(config, limits=replace(config.limits, max_model_len=context))
    found = sizing.options(config, partial(chosen_traits, EngineArgs()))
    if found and options.html:
        first = plan(found[0].plan.config)
        _write_page(options, first, name, _details(first, [], None))
    if options.json:
        entries = [
            {
                "device": option.device,
                "count": option.plan.limits.parallel.ranks,
                "format": option.plan.precision.name,
                "flags": option.flags,
                "peak_bytes": option.plan.device.peak_bytes,
                "budget_bytes": option.plan.budget.device_bytes,
                "estimated_tokens_per_second": tokens_per_second(option.plan),
            }
            for option in found
        ]
        print(
            json.dumps(
                {"fits": bool(found), "users": options.users, "context": context, "options": entries},
                indent=1,
            )
        )
    else:
        plan_display.show_options(found, name, options.users, context)
    return bool(found)


def _details(planned: Plan, found: list[Suggestion], command: str | None) -> list[str]:
    device = planned.device
    lines = [
        "Reserve: " + ", ".join(f"{name} {format_bytes(size)}" for name, size in device.reserves.items())
    ]
    if not planned.config.budget.is_one_memory:
        largest = report.largest_allocation(device, planned.allocation_cap)
        lines.append(f"Largest allocation: {format_bytes(largest)}")
        lines.append(
            f"Main memory: {format_bytes(planned.host.peak_bytes)} ({report.breakdown(planned.host)})"
        )
    if not planned.fits:
        lines += report.way_out(planned, found)
    else:
        lines += [report.capacity(planned), *report.choices(planned)]
        if (speed := tokens_per_second(planned)) is not None:
            lines.append(f"Estimate, from the GPU's bandwidth: about {speed:.0f} tokens/s for one user.")
        if command is not None:
            lines += ["", command]
    if gaps := report.gaps(planned):
        lines += ["", f"This version plans the run but cannot serve it. It lacks {'; '.join(gaps)}."]
    return lines


def _serve_command(parser: Parser, options: Namespace, planned: Plan, name: str) -> str:
    gpu = planned.config.budget.gpu
    device = ["--device", gpu.kind if gpu else "cpu"] if gpu or options.device else []
    # A key must not end up in a report that people pass around.
    left_out = {"model", "device", "api_key", "json", "html", *flags_of(PlanArgs)}
    given = parser.words_for(options, leave_out=left_out | (set() if "cpu" in device else {"card_memory"}))
    return shlex.join(["xpu-llm", "serve", "--model", name, *device, *given, *report.chosen_flags(planned)])


def _write_page(options: Namespace, planned: Plan, name: str, details: list[str]) -> None:
    if options.html is not None:
        from xpu_llm.memory.page import page  # its template engine is slow to import

        try:
            Path(options.html).expanduser().write_text(
                page(planned, name, details), "utf-8", errors="replace"
            )
        except OSError as error:
            raise InputError(f"Cannot write --html {options.html}: {error.strerror}.") from None
