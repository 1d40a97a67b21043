"""Line charts as inline SVG, with a doubling x axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

Points = Sequence[tuple[int, float]]

_WIDTH, _HEIGHT = 760, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 24, 16, 46


def line_chart(
    lines: Mapping[str, Points],
    x_title: str,
    y_title: str,
    *,
    log_y: bool = False,
    limit: float | None = None,
) -> str:
    """A legend and the chart. `limit` is drawn as the budget. On a log scale, zeros are left out."""
    xs = sorted({x for points in lines.values() for x, _ in points})
    top = max(limit or 0, *(y for points in lines.values() for _, y in points))
    ticks = _log_ticks(top) if log_y else _even_ticks(top)
    to_x = _scale(math.log2, xs[0], xs[-1], _LEFT, _WIDTH - _RIGHT)
    to_y = _scale(math.log2 if log_y else float, ticks[0], ticks[-1], _HEIGHT - _BOTTOM, _TOP)

    def rule(y: float, style: str) -> str:
        return f'<path class="{style}" d="M{_LEFT} {to_y(y):.1f}H{_WIDTH - _RIGHT}"/>'

    def label(x: float, y: float, text: str, anchor: str, extra: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{escape(text)}</text>'

    parts = [rule(tick, "grid") + label(_LEFT - 8, to_y(tick) + 4, f"{tick:g}", "end") for tick in ticks]
    parts += (label(to_x(x), _HEIGHT - _BOTTOM + 18, str(x), "middle") for x in xs if x & (x - 1) == 0)
    parts.append(label((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, x_title, "middle"))
    parts.append(label(-(_HEIGHT - _BOTTOM + _TOP) / 2, 14, y_title, "middle", 'transform="rotate(-90)"'))
    if limit is not None:
        parts.append(rule(limit, "limit") + label(_LEFT + 6, to_y(limit) - 6, "budget", "start"))
    legend = []
    for index, (name, points) in enumerate(lines.items()):
        drawn = [(x, y) for x, y in points if y > 0 or not log_y]
        path = " ".join(f"{to_x(x):.1f},{to_y(y):.1f}" for x, y in drawn)
        dots = "".join(
            f'<circle cx="{to_x(x):.1f}" cy="{to_y(y):.1f}" r="3.5"><title>{x}: {y:.4g}</title></circle>'
            for x, y in drawn
        )
        parts.append(f'<g class="line c{index}"><polyline points="{path}"/>{dots}</g>')
        legend.append(f'<li><i class="c{index}"></i>{escape(name)}{"" if drawn else " (does not fit)"}</li>')
    return (
        f'<ul class="legend">{"".join(legend)}</ul>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(y_title)} by {escape(x_title)}">'
        f"{''.join(parts)}</svg>"
    )


def _scale(
    warp: Callable[[float], float], low: float, high: float, start: int, end: int
) -> Callable[[float], float]:
    span = (warp(high) - warp(low)) or 1
    return lambda value: start + (end - start) * (warp(value) - warp(low)) / span


def _even_ticks(top: float) -> list[float]:
    magnitude = 10.0 ** math.floor(math.log10(top / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= top / 5)
    return [step * index for index in range(int(top * 1.05 / step) + 2)]


def _log_ticks(top: float) -> list[float]:
    return [4.0**power for power in range(math.ceil(math.log(max(top, 4), 4)) + 1)]
