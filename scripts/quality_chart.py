"""Draws docs/quality.svg from the table of the 1.7B model in docs/rotated.md."""

import math

from speed_chart import COLOURS, DOCS, text

SERIES = {"xpu-llm": COLOURS[0], "xpu-llm, calibrated": "#d9730d", "llama.cpp": "#66727f"}
LEFT, TOP, WIDTH, HEIGHT = 60, 56, 600, 360
MEGABYTES, DIVERGENCES = (600, 1500), (0.003, 1)


def points(page: str) -> list[tuple[str, str, float, float]]:
    """Each row's series, format, megabytes and divergence."""
    rows = page[page.index("| SmolLM2-1.7B |") :].partition("\n\n")[0].splitlines()[2:]
    cells = ([cell.strip().replace(",", "") for cell in row.split("|")[1:-1]] for row in rows)
    return [
        (source.replace(" calibrated", ", calibrated"), name.replace("`", ""), float(size), float(mean))
        for name, source, size, mean, *_ in cells
    ]


def place(megabytes: float, divergence: float) -> tuple[float, float]:
    across = (megabytes - MEGABYTES[0]) / (MEGABYTES[1] - MEGABYTES[0])
    down = math.log(DIVERGENCES[1] / divergence) / math.log(DIVERGENCES[1] / DIVERGENCES[0])
    return LEFT + WIDTH * across, TOP + HEIGHT * down


def dot(x: float, y: float, series: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{SERIES[series]}"/>'


def chart(page: str) -> str:
    shapes = [text(10, 20, "KL divergence by the weights' megabytes: SmolLM2-1.7B", ' font-weight="bold"')]
    for index, series in enumerate(SERIES):
        shapes += [dot(LEFT + 170 * index, 38, series), text(LEFT + 170 * index + 10, 42, series)]
    for divergence in (0.003, 0.01, 0.03, 0.1, 0.3, 1):
        y = place(0, divergence)[1]
        shapes.append(f'<path d="M{LEFT} {y:.0f}h{WIDTH}" stroke="#dde2e7"/>')
        shapes.append(text(LEFT - 8, y + 4, str(divergence), ' text-anchor="end"'))
    for size in range(MEGABYTES[0], MEGABYTES[1] + 1, 100):
        shapes.append(text(place(size, 1)[0], TOP + HEIGHT + 20, str(size), ' text-anchor="middle"'))
    for series, name, size, divergence in points(page):
        x, y = place(size, divergence)
        # Ours lie below and to the left, so their labels go that way.
        on_right = series == "llama.cpp" or name.startswith(("sym", "auto"))
        style = f' font-size="11" fill="{SERIES[series]}" text-anchor="{"start" if on_right else "end"}"'
        shapes += [
            dot(x, y, series),
            text(x + (7 if on_right else -7), y + (10 if "sym" in name else 3), name, style),
        ]
    size = f'width="{LEFT + WIDTH + 30}" height="{TOP + HEIGHT + 32}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "quality.svg").write_text(chart((DOCS / "rotated.md").read_text()))
