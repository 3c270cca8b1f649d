"""The README's bar chart, and the plot of the norms' bandwidth."""

import hashlib
import json
from html import escape
from pathlib import Path

from figures.results import Results
from meshfuse.bench import norm_plot

# Each bar's label, with its suite and case. A case that has no result gets no bar.
BARS = {
    "GraphCast processor, inference": ("processor", "bfloat16, inference"),
    "GraphCast processor, training": ("processor", "bfloat16, training"),
    "The same under autocast": ("processor", "autocast, training"),
    "Graph attention, training": ("networks", "attention_mesh, training"),
    "AIFS processor, training": ("networks", "aifs_processor, training"),
    "DG Euler solver, 477,042 tetrahedra": ("dg", "Euler, 477,042"),
    "Marian, forward": ("transformer", "Marian, 256 x 32 tokens"),
    "BERT, training": ("transformer", "BERT, training, 64 x 128"),
}
LEFT, LONGEST_BAR, ROW = 250, 360, 26  # pixels


def speed_chart(results: Results) -> str:
    """SVG text. It is written directly, so that the same results always give the same file."""
    entries = {label: results[key] for label, key in BARS.items() if key in results}
    unit = round(LONGEST_BAR / max(1, *(entry["speedup"] for entry in entries.values())))
    cards = " and ".join(dict.fromkeys(entry["card"] for entry in entries.values()))
    shapes = []
    for at, (label, entry) in enumerate(entries.items(), 1):
        width, top = round(unit * entry["speedup"]), 8 + at * ROW
        beside = LEFT + max(width, unit) + 6
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width}" height="19" fill="#2a6fb0"/>',
            f'<text x="{beside}" y="{top + 14}">{entry["speedup"]:.2f}&#215;</text>',
        ]
    height = 16 + (len(entries) + 1) * ROW
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="680" height="{height}" fill="white"/>',
        *shapes,
        f'<path d="M{LEFT + unit} 26V{height - 8}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit}" y="19" text-anchor="middle">'
        f"stock torch.compile, {escape(cards)}</text>",
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def norm_plot_label(results: Results) -> str:
    """The last line of the norms' plot, which identifies the results that it shows.

    Each release of Matplotlib draws other bytes, so this line is compared instead of the file.
    """
    shown = [entry for (suite, _), entry in results.items() if suite == "norm" and "width" in entry]
    return f"<!-- results: {hashlib.sha256(json.dumps(shown).encode()).hexdigest()} -->\n"


def draw_norm_plot(results: Results, path: Path) -> None:
    norm_plot.draw(list(results.values()), path)
    with path.open("a", encoding="utf-8") as file:
        file.write(norm_plot_label(results))
