"""Draws docs/speed.svg from the speed table in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#0068b5", "#9aa5b1")
LEFT, TOP, LONGEST_BAR, BAR_HEIGHT, GROUP_HEIGHT = 110, 62, 420, 18, 48


def speed_table(page: str) -> list[list[str]]:
    """The heading, then our row, the peer's and their ratio."""
    heading, _, *rows = page[page.index("| Tokens a second |") :].splitlines()[:5]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in (heading, *rows)]


def text(x: float, y: float, content: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{content}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR_HEIGHT}" fill="{colour}"/>'


def chart(page: str) -> str:
    (_, *workloads), *rows, (_, *cells) = speed_table(page)
    ratios = list(map(float, cells))
    unit = LONGEST_BAR / max(ratios)
    shapes = [text(10, 20, f"Speed as a multiple of {rows[1][0]}'s: two Zen 5 cores", ' font-weight="bold"')]
    for index, (row, colour) in enumerate(zip(rows, COLOURS, strict=True)):
        x = LEFT + 120 * index
        shapes += [bar(x, 32, BAR_HEIGHT, colour), text(x + 24, 46, row[0])]
    for group, (workload, ratio) in enumerate(zip(workloads, ratios, strict=True)):
        y, length = TOP + group * GROUP_HEIGHT, unit * ratio
        shapes += [
            text(LEFT - 8, y + BAR_HEIGHT + 4, workload, ' text-anchor="end"'),
            bar(LEFT, y, length, COLOURS[0]),
            text(LEFT + length + 6, y + 14, f"{ratio:.2f}"),
            bar(LEFT, y + BAR_HEIGHT, unit, COLOURS[1]),
        ]
    size = f'width="{LEFT + LONGEST_BAR + 50}" height="{TOP + len(workloads) * GROUP_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart((DOCS / "performance.md").read_text()))
