"""Writing files so that a failure leaves the old one whole."""

import os
import uuid
from pathlib import Path


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_atomically` would raise later."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {str(target)!r}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(target)!r}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {str(target)!r}: its folder is read-only")


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    check_writable(path)
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
