"""Bringing the pages and charts of a checkout up to date with the results."""

from pathlib import Path

from figures import charts, markdown
from figures.results import Results
from figures.tables import WRITERS
from meshfuse.files import write_atomically

RESULTS, SPEED_CHART, NORM_PLOT = "docs/results.json", "docs/speed.svg", "docs/norm-bandwidth.svg"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _texts(root: Path, results: Results) -> dict[Path, str]:
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    filled = {page: markdown.fill(_read(page), WRITERS, results) for page in pages}
    return filled | {root / SPEED_CHART: charts.speed_chart(results)}


def outdated(root: Path, results: Results) -> list[Path]:
    """The files that do not show `results`."""
    stale = [path for path, text in _texts(root, results).items() if text != _read(path)]
    is_plotted = _read(root / NORM_PLOT).endswith(charts.norm_plot_label(results))
    return stale if is_plotted else [*stale, root / NORM_PLOT]


def update(root: Path, results: Results) -> list[Path]:
    """Rewrite the outdated files, and return them."""
    stale, texts = outdated(root, results), _texts(root, results)
    for path in stale:
        if path == root / NORM_PLOT:
            charts.draw_norm_plot(results, path)
        else:
            write_atomically(path, texts[path])
    return stale
