"""Plans in a terminal. Colours are plain escape codes, since rich is slow to import."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, zip_longest

from xpu_llm.base.sizes import format_bytes
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.sizing import Option, preference, recommended
from xpu_llm.memory.speed import PROMPT_TOKENS, estimate
from xpu_llm.reports import report

_BAR_CELLS = 64
_MOST_ROWS = 8
_SPEED_HEADS = f"{'tokens/s':>10}{'first token':>13}"
_ESTIMATES = f"Speeds are estimates for one user with a prompt of {PROMPT_TOKENS} tokens."
# A character as well as a colour, so that the bar can be read in a log.
_MARKS = {
    Kind.WEIGHTS: ("#", "30;44"),
    Kind.KV_CACHE: ("=", "30;42"),
    Kind.STATE: ("~", "30;45"),
    Kind.ACTIVATIONS: ("+", "30;43"),
    Kind.SWAP: ("s", "30;46"),
    Kind.SECOND_TIER: ("2", "30;41"),
    Kind.RESERVE: (":", "30;47"),
}
_FREE = (".", "2")
_BOLD_GREEN, _BOLD_RED = "1;32", "1;31"


def _paint(text: str, style: str) -> str:
    coloured = (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    return f"\x1b[{style}m{text}\x1b[0m" if coloured else text


def show_plan(plan: Plan, name: str, details: Sequence[str]) -> None:
    parts = plan.device.by_kind.items()
    legend = "   ".join(
        f"{_paint(*_MARKS[kind])} {kind.value} {format_bytes(size)}" for kind, size in parts if size
    )
    print(_paint(report.verdict(plan, name), _BOLD_GREEN if plan.fits else _BOLD_RED))
    print(f"  {_bar(plan)}", f"  {legend}", *details, sep="\n")


def _bar(plan: Plan) -> str:
    """The closing bracket is the budget; what does not fit runs past it."""
    usage, budget = plan.device, plan.budget.device_bytes
    per_cell = max(budget, usage.peak_bytes) / _BAR_CELLS
    edges = [round(total / per_cell) for total in accumulate(usage.by_kind.values(), initial=0)]
    cells = []
    for kind, (start, end) in zip(usage.by_kind, pairwise(edges), strict=True):
        cells += [_paint(*_MARKS[kind])] * (end - start)
    cells += [_paint(*_FREE)] * (_BAR_CELLS - edges[-1])
    cells.insert(round(budget / per_cell), "]")
    return "[" + "".join(cells)


def show_options(options: Sequence[Option], name: str, users: int, context: int, shows_all: bool) -> None:
    load = f"{name} for {users} at once, each with {context} tokens of context"
    if not options:
        print(f"No GPUs hold {load}. Lower --users or --context, or try --kv-cache-dtype int8.")
        return
    best = recommended(options)
    print(_paint(f"Recommended: {_gpus(best)} in {best.plan.precision.name} holds {load}.", _BOLD_GREEN))
    print(f"For its plan, add: {' '.join(best.flags)}\n")
    rows = options if shows_all else _shortlist(options)
    print(f"  {'GPUs':<20}{'format':<20}{'need per GPU':>14}{'offered':>12}{_SPEED_HEADS}")
    for option in rows:
        plan = option.plan
        need, offered = format_bytes(plan.device.peak_bytes), format_bytes(plan.budget.device_bytes)
        print(f"  {_gpus(option):<20}{plan.precision.name:<20}{need:>14}{offered:>12}{_speed_cells(plan)}")
    print(f"\n{_ESTIMATES} Several GPUs lose some to collectives.")
    if len(rows) < len(options):
        print(f"--all shows {len(options) - len(rows)} more, the least memory first.")


def _shortlist(options: Sequence[Option]) -> list[Option]:
    """Each format's best comes before any format's second."""
    by_format: dict[str, list[Option]] = {}
    for option in sorted(options, key=preference):
        by_format.setdefault(option.plan.precision.name, []).append(option)
    return [option for row in zip_longest(*by_format.values()) for option in row if option][:_MOST_ROWS]


def show_models(plans: Mapping[str, Plan], flags: Mapping[str, list[str]]) -> None:
    if not plans:
        print("None of the models in xpu-llm's catalogue fits. Name one to see what it needs.")
        return
    width = max(map(len, plans)) + 2
    print("These fit, the largest first:\n")
    print(f"  {'model':<{width}}{'format':<10}{'context':>8}{_SPEED_HEADS}")
    for name, plan in plans.items():
        format, context = str(plan.config.precision.low_bit), plan.limits.max_model_len
        print(f"  {name:<{width}}{format:<10}{context:>8}{_speed_cells(plan)}")
    first = next(iter(plans))
    print(f"\n{_ESTIMATES}\nFor one row's plan: {shlex.join(['xpu-llm', 'plan', first, *flags[first]])}")


def _gpus(option: Option) -> str:
    return f"{option.plan.limits.parallel.ranks} x {option.device}"


def _speed_cells(plan: Plan) -> str:
    speed = estimate(plan)
    rate = report.rounded(speed.tokens_per_second) if speed else "?"
    wait = f"{report.rounded(speed.first_token_seconds)} s" if speed else "?"
    offload = f"   {format_bytes(plan.offloaded_bytes)} offloaded" if plan.offloaded_bytes else ""
    return f"{rate:>10}{wait:>13}{offload}"
