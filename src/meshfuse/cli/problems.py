"""Showing a user's mistakes as one line, and our own bugs with their tracebacks."""

import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
import typer

from meshfuse.diagnostics.cache_folders import why_unwritable
from meshfuse.distributed.launchers import LaunchError
from meshfuse.distributed.startup import joined
from meshfuse.distributed.world import World
from meshfuse.extras import MissingExtraError
from meshfuse.outputs import OutputError
from meshfuse.versions import IncompatibleVersionError

_PLAIN = (IncompatibleVersionError, MissingExtraError, LaunchError, OSError, torch.OutOfMemoryError)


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
    shown: tuple[type[Exception], ...] = (*errors, *_PLAIN)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: typer.echo(f"Warning: {text}", err=True)
            yield
    except shown as error:
        is_ours = isinstance(error, OutputError)
        cause = isinstance(error, OSError) and not is_ours and why_unwritable()
        typer.echo(f"Error: {error}" + (f"\n{cause}" if cause else ""), err=True)
        raise typer.Exit(1) from error
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def on_ranks(*errors: type[Exception]) -> Iterator[World]:
    """`reported`, for a command that a launcher may start many times. Only rank 0 speaks."""
    with reported(*errors), joined(*errors, *_PLAIN) as world, ExitStack() as silence:
        if world.rank:
            warnings.simplefilter("ignore")
            silence.enter_context(redirect_stdout(silence.enter_context(open(os.devnull, "w"))))
        yield world
