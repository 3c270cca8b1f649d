"""The error and the warning for what users hand in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A file or a setting cannot be used. The message names it, and the cause."""


class InputWarning(UserWarning):
    """A problem that leaves the results right, such as a cache that cannot be written."""


def listed(items: Iterable[object], most: int = 12) -> str:
    names = [f"{item:g}" if isinstance(item, float) else str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "none"


@contextmanager
def as_os_error(path: Path) -> Iterator[None]:
    """Around writing netCDF, whose library reports a full disk as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"cannot write {str(path)!r}; is the disk full? {error}") from error
