"""The lines under a plan's verdict, in the terminal and on the pages."""

from xpu_llm.base.sizes import format_bytes
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.speed import estimate
from xpu_llm.memory.suggestions import Suggestion
from xpu_llm.reports import report


def details(planned: Plan, found: list[Suggestion], command: str | None) -> list[str]:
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
        if speed := estimate(planned):
            prompt = f"a prompt of {speed.prompt_tokens} tokens"
            lines.append(f"Estimate for one user with {prompt}: about {report.speed_words(speed)}.")
        else:
            lines.append("For an estimate of the speed, give --card-bandwidth.")
        if command is not None:
            lines += ["", command]
    if gaps := report.gaps(planned):
        lines += ["", f"This version plans the run but cannot serve it. It lacks {'; '.join(gaps)}."]
    return lines
