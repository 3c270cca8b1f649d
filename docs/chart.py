"""Draw the README's chart from the tables of performance.md: `python docs/chart.py`."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent
# Each bar's label, and how its row in performance.md begins.
BARS = {
    "GraphCast processor, inference": "bfloat16, inference",
    "GraphCast processor, training": "bfloat16, training",
    "The same under autocast": "float32 under bfloat16 autocast, training",
    "DG Euler solver, 477,042 tetrahedra": "477,042",
    "Marian, forward": "Marian",
    "BERT, training": "BERT-base",
}
LEFT, UNIT, ROW = 250, 130, 26  # pixels; UNIT is stock's speed


def draw() -> str:
    page, shapes = (DOCS / "performance.md").read_text(encoding="utf-8"), []
    for at, (label, row) in enumerate(BARS.items(), 1):
        found = re.search(rf"^\| {re.escape(row)}.*?\| ([\d.]+)\u00d7", page, re.MULTILINE)
        if found is None:
            raise ValueError(f"performance.md has no speed in a row that begins with {row!r}")
        width, top = round(UNIT * float(found[1])), 8 + at * ROW
        beside = LEFT + max(width, UNIT) + 6
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width}" height="19" fill="#2a6fb0"/>',
            f'<text x="{beside}" y="{top + 14}">{found[1]}&#215;</text>',
        ]
    height = 16 + (len(BARS) + 1) * ROW
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="680" height="{height}" fill="white"/>',
        *shapes,
        f'<path d="M{LEFT + UNIT} 26V{height - 8}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="19" text-anchor="middle">stock torch.compile, H100</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(), encoding="utf-8")
