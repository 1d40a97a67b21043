"""Plans in a terminal. Colours are plain escape codes, since rich is slow to import."""

import os
import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise

from xpu_llm.base.sizes import format_bytes
from xpu_llm.memory import report
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.sizing import Option
from xpu_llm.memory.speed import tokens_per_second

_BAR_CELLS = 64
# A character as well as a colour, so that the bar can be read in a log.
_MARKS = {
    Kind.WEIGHTS: ("#", "30;44"),
    Kind.KV_CACHE: ("=", "30;42"),
    Kind.STATE: ("~", "30;45"),
    Kind.ACTIVATIONS: ("+", "30;43"),
    Kind.SWAP: ("s", "30;46"),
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


def show_options(options: Sequence[Option], name: str, users: int, context: int) -> None:
    load = f"{name} for {users} at once, each with {context} tokens of context"
    if not options:
        print(f"No GPUs hold {load}. Lower --users or --context, or try --kv-cache-dtype int8.")
        return
    print(f"These hold {load}, the least memory first:\n")
    print(f"  {'GPUs':<20}{'format':<20}{'need per GPU':>14}{'offered':>12}{'tokens/s':>10}")
    for option in options:
        plan = option.plan
        gpus = f"{plan.limits.parallel.ranks} x {option.device}"
        need, offered = format_bytes(plan.device.peak_bytes), format_bytes(plan.budget.device_bytes)
        format, speed = plan.precision.name, tokens_per_second(plan)
        print(f"  {gpus:<20}{format:<20}{need:>14}{offered:>12}{speed:>10.0f}")
    print("\nSpeeds are estimates for one user, from bandwidth alone; several GPUs lose some to collectives.")
    print(f"For one row's plan, add its flags, as in: {' '.join(options[0].flags)}")
