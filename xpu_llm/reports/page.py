"""A plan as one self-contained HTML page, and the drawings that the server's page shares."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment

from xpu_llm.base.sizes import GIB, format_bytes
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.sizing import frontier, in_each_format
from xpu_llm.reports import report
from xpu_llm.reports.charts import line_chart

_STEP_SIZES = [1 << bit for bit in range(6, 16)]


class Charts:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._peaks: dict[str, list[tuple[int, float]]] = {}
        self.frontiers: dict[str, list[tuple[int, int]]] = {}

    def work_out(self) -> Iterator[None]:
        """It yields often, so that a server can do other work in between."""
        configs = {smallest_plan(one).precision.name: one for one in in_each_format(self._plan.config)}
        for format, config in configs.items():
            yield
            self._peaks[format], self.frontiers[format] = _peaks(config, self._plan), []
            for point in frontier(config):
                self.frontiers[format].append(point)
                yield

    def by_step_size(self) -> str:
        budget = self._plan.budget.device_bytes
        return line_chart(self._peaks, "--max-num-batched-tokens", "GiB", limit=budget / GIB)

    def users_by_context(self) -> str:
        return line_chart(self.frontiers, "context in tokens", "users", log_y=True)


def memory_bar(plan: Plan) -> dict[str, Any]:
    budget, usage = plan.budget.device_bytes, plan.device
    full = max(budget, usage.peak_bytes)
    parts = [
        {
            "colour": colour,
            "percent": round(100 * size / full, 2),
            "label": f"{kind.value} {format_bytes(size)}",
        }
        for colour, (kind, size) in enumerate(usage.by_kind.items())
        if size
    ]
    return {"budget_percent": round(100 * budget / full, 2), "parts": parts}


def page(plan: Plan, name: str, details: list[str]) -> str:
    charts = Charts(plan)
    list(charts.work_out())
    template = Environment(autoescape=True).from_string(
        Path(__file__).with_name("page.html").read_text("utf-8")
    )
    return template.render(
        name=name,
        fits=plan.fits,
        verdict=report.verdict(plan, name),
        details="\n".join(details),
        context=plan.limits.max_model_len,
        **memory_bar(plan),
        step_chart=charts.by_step_size(),
        frontier_chart=charts.users_by_context(),
        frontiers=charts.frontiers,
        frontier_rows=zip(*charts.frontiers.values(), strict=True),
    )


def _peaks(config: RunConfig, plan: Plan) -> list[tuple[int, float]]:
    fixed = replace(
        config.limits, max_model_len=plan.limits.max_model_len, max_num_seqs=plan.limits.max_num_seqs
    )
    least = smallest_plan(replace(config, limits=fixed))
    sizes = sorted({*_STEP_SIZES, plan.limits.max_num_batched_tokens})
    return [(size, least.with_limits(max_num_batched_tokens=size).device.peak_bytes / GIB) for size in sizes]
