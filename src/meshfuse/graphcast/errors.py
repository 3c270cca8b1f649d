"""The error and the warning for what users hand in."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file or a setting cannot be used. The message names it, and the cause."""


class InputWarning(UserWarning):
    """A file is used under an assumption that may be wrong."""


def listed(items: Iterable[object], most: int = 12) -> str:
    names = [f"{item:g}" if isinstance(item, float) else str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "none"
