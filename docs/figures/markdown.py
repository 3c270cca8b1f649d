"""Writing results as Markdown tables, and putting generated text into the pages."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from figures.results import Entry, Results

Cell = Callable[[Entry], str]
Writer = Callable[[Results], str]

TIMES = "\N{MULTIPLICATION SIGN}"
_REGION = re.compile(r"(<!-- generated: (.+?) -->).*?(<!-- end -->)", re.DOTALL)


def figure(entry: Entry, path: str) -> Any:
    """The figure at a path such as "stock.milliseconds", or None if the entry has none."""
    value: Any = entry
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def number(path: str, spec: str | None = None, scale: float = 1, unit: str = "") -> Cell:
    """Without a format `spec`, a figure gets two decimals under 10, one under 100, else none."""

    def cell(entry: Entry) -> str:
        if (value := figure(entry, path)) is None:
            return ""
        value *= scale
        decimals = 2 if value < 10 else 1 if value < 100 else 0
        return f"{value:{spec or f',.{decimals}f'}}{unit}"

    return cell


def ratio(above: str, below: str, unit: str = "") -> Cell:
    def cell(entry: Entry) -> str:
        top, bottom = figure(entry, above), figure(entry, below)
        return "" if top is None or bottom is None else f"{top / bottom:.2f}{unit}"

    return cell


def flagged(text: str, entry: Entry) -> str:
    return f"{text} (**inaccurate**)" if entry.get("accurate") is False else text


def _origin(entry: Entry) -> str:
    at_once = f", {entry['at_once']} at a time" if entry.get("at_once", 1) > 1 else ""
    return f"{entry['card']}, PyTorch {entry['pytorch']}, commit {entry['commit']}{at_once}"


def _origins(entries: Sequence[Entry]) -> str:
    """Where most of the entries were measured, and then where the others were."""
    cases: dict[str, list[str]] = {}
    for entry in entries:
        cases.setdefault(_origin(entry), []).append(f"`{entry['case']}`")
    usual, *others = sorted(cases, key=lambda origin: -len(cases[origin]))
    exceptions = (f" For {', '.join(cases[origin])}: {origin}." for origin in others)
    return f"Measured on {usual}.{''.join(exceptions)}"


def grid(
    headings: Sequence[str], rows: Sequence[Sequence[str]], entries: Sequence[Entry], words: int = 1
) -> str:
    """A table and where its `entries` were measured. Columns without a figure are left out.

    The first `words` columns are text, and are aligned to the left.
    """
    if not entries:
        return "\n\nNo results have been published yet.\n\n"
    kept = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    lines = [f"| {' | '.join(row[at] for at in kept)} |" for row in (headings, *rows)]
    lines.insert(1, "|" + "".join("--:|" if at >= words else "---|" for at in kept))
    return "\n\n" + "\n".join(lines) + f"\n\n{_origins(entries)}\n\n"


def fill(page: str, writers: Mapping[str, Writer], results: Results) -> str:
    """Rewrite the text between each `<!-- generated: NAME -->` and the next `<!-- end -->`."""
    return _REGION.sub(lambda found: found[1] + writers[found[2]](results) + found[3], page)
