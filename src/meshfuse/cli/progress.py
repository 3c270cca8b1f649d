"""Progress, on a terminal or in a log file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def progress(total: int, done: int = 0, unit: str = "step", rank: int = 0) -> Iterator[Any]:
    """A function to call after each step. In a log file, it prints a line for each tenth."""
    if rank:
        yield lambda status="": None
        return
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(status: str = "") -> None:
            nonlocal done
            done += 1
            bar.update(task, completed=done, description=status)
            if not console.is_terminal and 10 * done // total > 10 * (done - 1) // total:
                typer.echo(f"{unit} {done}/{total}  {status}".rstrip(), err=True)

        yield advance
