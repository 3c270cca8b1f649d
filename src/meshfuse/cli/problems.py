"""Showing a user's mistakes as one line, and our own bugs with their tracebacks."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import typer

from meshfuse.extras import MissingExtraError


def _terminate(number: int, _frame: Any) -> None:
    raise SystemExit(128 + number)


@contextmanager
def reported(*errors: type[Exception]) -> Iterator[None]:
    """Print warnings and these errors plainly. Signals unwind, so that drafts are removed."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in endings if is_main and signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _terminate)
    shown: tuple[type[Exception], ...] = (
        *errors,
        MissingExtraError,
        OSError,
        torch.OutOfMemoryError,
    )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: typer.echo(f"Warning: {text}", err=True)
            yield
    except shown as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
