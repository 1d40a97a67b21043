"""A plan as one self-contained HTML page."""

from dataclasses import replace
from pathlib import Path

from jinja2 import Environment

from xpu_llm.base.sizes import GIB, format_bytes
from xpu_llm.memory import report
from xpu_llm.memory.charts import line_chart
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.sizing import frontier, in_each_format

_STEP_SIZES = [1 << bit for bit in range(6, 16)]


def page(plan: Plan, name: str, details: list[str]) -> str:
    configs = {smallest_plan(config).precision.name: config for config in in_each_format(plan.config)}
    budget, usage = plan.budget.device_bytes, plan.device
    full = max(budget, usage.peak_bytes)
    peaks = {format: _peaks(config, plan) for format, config in configs.items()}
    frontiers = {format: list(frontier(config)) for format, config in configs.items()}
    template = Environment(autoescape=True).from_string(
        Path(__file__).with_name("page.html").read_text("utf-8")
    )
    return template.render(
        name=name,
        fits=plan.fits,
        verdict=report.verdict(plan, name),
        details="\n".join(details),
        context=plan.limits.max_model_len,
        budget_percent=round(100 * budget / full, 2),
        parts=[
            {
                "colour": colour,
                "percent": round(100 * size / full, 2),
                "label": f"{kind.value} {format_bytes(size)}",
            }
            for colour, (kind, size) in enumerate(usage.by_kind.items())
            if size
        ],
        step_chart=line_chart(peaks, "--max-num-batched-tokens", "GiB", limit=budget / GIB),
        frontier_chart=line_chart(frontiers, "context in tokens", "users", log_y=True),
        frontiers=frontiers,
        frontier_rows=zip(*frontiers.values(), strict=True),
    )


def _peaks(config: RunConfig, plan: Plan) -> list[tuple[int, float]]:
    fixed = replace(
        config.limits, max_model_len=plan.limits.max_model_len, max_num_seqs=plan.limits.max_num_seqs
    )
    least = smallest_plan(replace(config, limits=fixed))
    sizes = sorted({*_STEP_SIZES, plan.limits.max_num_batched_tokens})
    return [(size, least.with_limits(max_num_batched_tokens=size).device.peak_bytes / GIB) for size in sizes]
