"""SamplingMetadata docs/performance.svg from the first table in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, TOP, PITCH = 290, 420, 44, 34
OURS, PEER = "#1f6feb", "#9aa4af"


def rows(page):
    head, _, *lines = re.search(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    names = [cell.strip() for cell in head.split("|")]
    for line in lines:
        yield dict(zip(names, (cell.strip(" `") for cell in line.split("|")), strict=True))


def text(x, y, words, anchor="start", colour="#1f2328"):
    return (
        f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
    )


def draw(page):
    shown = [row for row in rows(page) if row["Limit"]]
    bottom = TOP + PITCH * len(shown)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 60} {bottom + 26}" '
        'font-family="Helvetica,Arial,DejaVu Sans" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT - 10, 22, "Tokens a second on an H100", "end"),
        text(LEFT, 22, "■ vLLM", colour=OURS),
        text(LEFT + 70, 22, "■ mini-SGLang", colour="#6e7781"),
    ]
    for quarter, label in enumerate(["0", "25%", "50%", "75%", "The limit"]):
        x = LEFT + WIDTH * quarter // 4
        parts.append(f'<path d="M{x} {TOP - 8}V{bottom}" stroke="#d8dee4"/>')
        parts.append(text(x, bottom + 16, label, "middle"))
    for index, row in enumerate(shown):
        top = TOP + PITCH * index
        parts.append(text(LEFT - 10, top + 11, f"{row['Model']}: {row['Workload']}", "end"))
        for y, rate, colour in (top, row["vLLM"], OURS), (top + 13, row["mini-SGLang"], PEER):
            if rate:
                width = WIDTH * int(rate.replace(",", "")) // int(row["Limit"].replace(",", ""))
                parts.append(f'<path d="M{LEFT} {y}h{width}v12H{LEFT}z" fill="{colour}"/>')
                parts.append(text(LEFT + width + 4, y + 10, rate))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw((DOCS / "performance.md").read_text()), "utf-8")
