"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

MIN_WIDTH = 120
_MIN_LAST_WIDTH = 40


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells are never read as markup, and only the last wraps, at the terminal's width."""
    table = Table(box=None, pad_edge=False)
    rows = list(rows)
    *widths, _ = (max(map(cell_len, column)) for column in zip(headings, *rows, strict=True))
    for heading in headings[:-1]:
        table.add_column(heading, no_wrap=True)
    table.add_column(headings[-1], overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(color_system=None, force_jupyter=False)
    console.width = max(console.width, MIN_WIDTH, sum(widths) + 2 * len(widths) + _MIN_LAST_WIDTH)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
