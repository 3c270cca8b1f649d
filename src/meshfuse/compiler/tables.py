"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

MIN_WIDTH = 120


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells are never read as markup, and wrap at the terminal's width."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(color_system=None, force_jupyter=False)
    console.width = max(console.width, MIN_WIDTH)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
