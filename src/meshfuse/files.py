"""Writing files so that a failure leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]

_TAG_LENGTH = 12  # random hexadecimal digits in the name of a draft


def check_writable(path: PathLike, *, folder: bool = False) -> None:
    """Raise now what writing would raise later. With `folder`, it is a folder that is written."""
    target = Path(path)
    if target.is_dir() and not folder:
        raise IsADirectoryError(f"cannot write {str(target)!r}: it is a folder")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"cannot write {str(target)!r}: it is a device or a pipe; name a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(target)!r}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {str(target)!r}: its folder is read-only")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:_TAG_LENGTH]}.{suffix}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that a killed process left in `folder`. No other may be writing there."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * _TAG_LENGTH}.partial"):
        _remove(draft)


@contextmanager
def drafted(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """A hidden path to write to, which replaces `path` if the block ends without error."""
    check_writable(path, folder=folder)
    target = Path(path).resolve()  # a link stays a link
    draft = _beside(target, "partial")
    try:
        yield draft
        for part in filter(Path.is_file, draft.rglob("*") if folder else [draft]):
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        if folder and target.exists():  # folders cannot be swapped in one step
            old = target.rename(_beside(target, "old"))
            draft.rename(target)
            _remove(old)
        else:
            draft.replace(target)
    except OSError as error:
        if error.errno and error.filename is None:  # such as a full disk
            error.filename = str(target)
        raise
    finally:
        _remove(draft)


def write_atomically(path: PathLike, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8")
