"""From flags to a loading engine. `serve` and `LLM` start alike because both come here."""

import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from xpu_llm.cli import flags, speculation
from xpu_llm.cli.engine_setup import first_setups, restart_setups
from xpu_llm.cli.placement import Placement, RayPlacement, wants_ray
from xpu_llm.cli.wish import model_name, read_wish, tokenizer_source, weights_source
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.spec.devices import GPU_KINDS
from xpu_llm.spec.errors import InputError, RefusedError
from xpu_llm.spec.model_config import read_model_spec
from xpu_llm.spec.saved_model import check_target
from xpu_llm.spec.source import TOKENIZER_FILES


@dataclass(frozen=True)
class CheckedPlan:
    plan: Plan
    placement: Placement
    summary: list[str]


def checked_plan(options: Namespace) -> CheckedPlan:
    """A plan that may start. No weight has been read or downloaded."""
    if (options.device or "auto").lower() not in ("auto", "cpu", *GPU_KINDS):
        raise InputError(
            f"--device {options.device} can only be planned. To serve, use auto, cpu, xpu or cuda."
        )
    name, config = model_name(options), weights_source(options).config_file()
    model = read_model_spec(config)
    placement = RayPlacement(options) if wants_ray(options) else Placement(options)
    planned = plan(read_wish(options, model, placement))
    on_card = planned.wish.budget.card is not None
    if idle := [*flags.flags_without_effect(options, on_card), *speculation.without_effect(options, model)]:
        print(f"These flags have no effect here: {', '.join(idle)}.", file=sys.stderr)
    lines = [report.verdict(planned, name), f"  {report.breakdown(planned.device)}"]
    lacking = [f"This version does not support {gap}." for gap in report.gaps(planned)]
    # Overcommitting may find more memory, but not more blocks than the user fixed.
    if not planned.fits and not (options.allow_overcommit and planned.holds_its_users):
        raise RefusedError("\n".join([*lines, *report.way_out(planned, suggestions(planned)), *lacking]))
    if lacking:
        raise InputError("\n".join(lacking))
    if options.low_bit_save_path is not None:
        _check_saving(options, planned)
    if not planned.fits:
        print(f"Warning: {lines.pop(0).removeprefix('Refused: ')}", file=sys.stderr)
        print("Starting anyway, as --allow-overcommit asks. The system may kill the server.", file=sys.stderr)
    return CheckedPlan(planned, placement, [*lines, report.capacity(planned), *report.choices(planned)])


def start_engine(options: Namespace, checked: CheckedPlan) -> Supervisor:
    """Downloads what is missing. Call it on a thread that lasts as long as the engine shall."""
    source = weights_source(options)
    setups = first_setups(options, checked.plan, checked.placement)
    next_setups = partial(
        restart_setups, options, setups, checked.plan, checked.placement, model_name(options)
    )
    if options.low_bit_save_path is not None:  # only the first process saves
        files = [
            source.find("generation_config.json"),
            *map(tokenizer_source(options).find, TOKENIZER_FILES),
        ]
        target = Path(options.low_bit_save_path).expanduser()
        setups = [replace(setups[0], save_path=str(target), side_files=[str(file) for file in files if file])]
    return Supervisor(checked.placement.executor, setups, next_setups, options.step_timeout)


def _check_saving(options: Namespace, planned: Plan) -> None:
    if planned.wish.model.stored is not None:
        raise InputError("--low-bit-save-path needs a float model, and this one is low-bit already.")
    if weights_source(options).gguf_file() is not None:
        raise InputError("--low-bit-save-path needs a model in safetensors, and this one is a GGUF file.")
    if planned.wish.precision.low_bit is None:
        raise InputError("--low-bit-save-path needs a format, as in --load-in-low-bit sym_int4.")
    if planned.limits.split.ranks > 1 or wants_ray(options):
        raise InputError("--low-bit-save-path needs one rank on this machine. Use `xpu-llm quantize` first.")
    check_target(Path(options.low_bit_save_path).expanduser())
