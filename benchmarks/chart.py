"""Draws docs/performance.svg from the first table in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, TOP, PITCH, MOST = 260, 130, 40, 17, 3.5  # UNIT is the width of a ratio of 1.


def ratios(page):
    """Each model has a row of our rates, and then one of upstream's."""
    head, _, *lines = re.search(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    workloads, *rows = ([x.strip(" `") for x in line.split("|")[1:-1]] for line in [head, *lines])
    for ours, upstream in zip(rows[::2], rows[1::2], strict=True):
        for workload, *cells in zip(workloads[2:], ours[2:], upstream[2:], strict=True):
            if all(cells):
                rate, baseline = (int(re.sub(r"\D", "", cell)) for cell in cells)
                yield f"{ours[0]}: {workload}", rate / baseline


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="#1f2328">{escape(words)}</text>'


def draw(page):
    bars = list(ratios(page))
    right, bottom = LEFT + round(MOST * UNIT), TOP + PITCH * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right} {bottom + 26}" '
        'font-family="Helvetica,Arial,DejaVu Sans" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 22, "Our rate on an H100, as a multiple of vLLM 0.26's"),
    ]
    for index, (label, ratio) in enumerate(bars):
        top, width = TOP + PITCH * index, round(ratio * UNIT)
        parts.append(text(LEFT - 10, top + 10, label, "end"))
        parts.append(f'<path d="M{LEFT} {top}h{width}v12H{LEFT}z" fill="#1f6feb"/>')
        parts.append(text(LEFT + width + 4, top + 10, f"{ratio:.2f}"))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#1f2328"/>')
    parts.append(text(LEFT + UNIT, bottom + 16, "vLLM 0.26", "middle"))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw((DOCS / "performance.md").read_text()), "utf-8")
