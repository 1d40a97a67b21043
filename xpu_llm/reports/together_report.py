"""The plan for several models in words, and as JSON."""

from collections.abc import Sequence
from typing import Any

from xpu_llm.base.sizes import format_bytes
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.memory.together import Together
from xpu_llm.reports import plan_json, report


def refusal(together: Together, index: int, name: str) -> list[str]:
    refused = _refused(together, index)
    return [
        report.verdict(refused, name),
        f"  {report.breakdown(refused.device)}",
        *report.way_out(refused, suggestions(refused)),
    ]


def summary(together: Together, names: Sequence[str]) -> list[str]:
    """For models that each fit alone."""
    lines = []
    for name, member in zip(names, together.members, strict=True):
        sizes = " and ".join(
            f"{format_bytes(size)} of {memory}" for memory, size in member.engine_bytes.items()
        )
        lines.append(f"{name} in {member.plan.precision.name} takes {sizes} while it is loaded.")
        lines += (f"  {line}" for line in (report.capacity(member.plan), *report.choices(member.plan)))
    lines.append(
        f"The server takes {format_bytes(together.server_bytes)}, with every model's tokenizer and queue."
    )
    is_all = together.holds(range(len(names)))
    lines.append("All can be loaded together:" if is_all else "They take turns. These can be loaded at once:")
    for group in together.groups:
        peaks = together.peak_bytes(group)
        sizes = ", ".join(
            f"{format_bytes(peaks[memory])} of {format_bytes(size)} of {memory}"
            for memory, size in together.offers.items()
            if peaks[memory]
        )
        lines.append(f"  {' + '.join(names[index] for index in group)}: {sizes}")
    return lines


def as_json(together: Together, names: Sequence[str]) -> dict[str, Any]:
    models = []
    for index, (name, member) in enumerate(zip(names, together.members, strict=True)):
        planned = _refused(together, index) if index in together.refused else member.plan
        own = plan_json.as_json(planned, [] if planned.fits else suggestions(planned))
        models.append({"name": name, "engine_bytes": member.engine_bytes} | own)
    return {
        "fits": not together.refused,
        "budget_bytes": together.offers,
        "server_bytes": together.server_bytes,
        "peak_bytes": together.most_host_bytes,
        "together": [
            {"models": [names[index] for index in group], "peak_bytes": together.peak_bytes(group)}
            for group in together.groups
        ],
        "models": models,
    }


def _refused(together: Together, index: int) -> Plan:
    return plan(together.alone(index))
