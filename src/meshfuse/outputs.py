"""What a command may replace. Every command checks its outputs here before it computes.

1. An input is never replaced, not even with `--overwrite`.
2. An earlier result of the same command and the same problem may be replaced.
3. Anything else that holds data needs `--overwrite`.

A command that keeps writing to a folder also holds the folder's lock while it runs.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshfuse.files import PathLike, check_writable, drafted, remove_drafts

LOCK_NAME = ".meshfuse.lock"
_MAX_BYTES = 64 << 20  # of a summary or a figure that is read to recognise it
_MOMENT = 10  # seconds between the last writes to two outputs of one run

# Looks at an existing output. It returns None for an earlier result of the same command and
# problem, and otherwise says what the file is, such as "it is a forecast from another start".
Objection = Callable[[Path], str | None]


class OutputError(OSError):
    """Writing an output would destroy data, or another run is writing there."""


def _lies_in(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or lies below it. Files are compared, since names may be links."""
    inner = inner.resolve()
    places = (place for place in (inner, *inner.parents) if place.exists())
    return outer.exists() and any(place.samefile(outer) for place in places)


def protect_inputs(path: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Refuse an output that is an input, holds one, or lies in one such as a Zarr store."""
    target = Path(path)
    for source in (Path(source) for source in inputs if source is not None):
        holds, is_inside = _lies_in(source, target), _lies_in(target, source)
        if holds or is_inside:
            relation = "is" if holds and is_inside else "holds" if holds else "lies in"
            raise OutputError(
                f"cannot write {str(target)!r}: it {relation} the input {str(source)!r}; "
                "choose another name for the output"
            )


def check_distinct(*paths: PathLike | None) -> None:
    """Refuse two outputs of one command that would replace each other."""
    given = [Path(path) for path in paths if path is not None]
    for first, second in itertools.permutations(given, 2):
        if first.resolve().is_relative_to(second.resolve()):
            raise OutputError(
                f"cannot write both {str(first)!r} and {str(second)!r}: one would replace the "
                "other; give each output its own name"
            )


def _holds_data(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def check_output(
    path: PathLike,
    objection: Objection,
    *,
    inputs: Iterable[PathLike | None] = (),
    overwrite: bool = False,
    folder: bool = False,
) -> None:
    """Raise unless the three rules allow writing `path`.

    With `folder`, the output is a folder that is replaced whole, such as a Zarr store. For a
    folder that a run adds files to, take `locked` and check each file that the run would replace.
    """
    target = Path(path)
    check_writable(target, folder=folder)
    protect_inputs(target, inputs)
    if not overwrite and _holds_data(target) and (reason := objection(target)):
        raise OutputError(
            f"will not replace {str(target)!r}: {reason}; choose another output, or give "
            "--overwrite"
        )


def read_json_object(path: Path) -> dict[str, Any]:
    """An earlier JSON result, for an `Objection` to look at. Any other file gives `{}`."""
    if path.stat().st_size > _MAX_BYTES:
        return {}
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def stamp(command: str, *problem: object) -> str:
    """A line for an output's metadata, which is equal for the same command and problem."""
    return f"meshfuse {command} {hashlib.sha256(repr(problem).encode()).hexdigest()[:16]}"


def save_figure(figure: Any, path: Path, line: str, **options: Any) -> None:
    """Write a figure of Matplotlib with the stamp `line`, for `figure_objection` to find."""
    kind = path.suffix[1:].lower()
    if kind in ("png", "svg", "pdf"):
        options["metadata"] = {"Subject" if kind == "pdf" else "Description": line}
    elif kind in ("jpg", "jpeg"):
        options["pil_kwargs"] = {"comment": line}
    with drafted(path) as draft:
        figure.savefig(draft, format=kind, **options)


def figure_objection(line: str, written_with: Path | None = None) -> Objection:
    """The first release stamped no figures. `written_with` is its result of the same problem, which
    vouches for a figure that was written at the same moment.
    """

    def objection(path: Path) -> str | None:
        if written_with and abs(path.stat().st_mtime - written_with.stat().st_mtime) < _MOMENT:
            return None
        is_ours = path.stat().st_size <= _MAX_BYTES and line.encode() in path.read_bytes()
        return None if is_ours else "it is no earlier plot of the same results"

    return objection


@contextmanager
def locked(folder: PathLike) -> Iterator[Path]:
    """Create a run's folder, and keep other runs out of it. Of many ranks, only one calls this.

    The operating system holds the lock, so a killed run releases it. The drafts that such a run
    left in the folder are removed, and at the end so is the lock's file.
    """
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise OutputError(f"cannot write to the folder {str(path)!r}: it is a file")
    path.mkdir(parents=True, exist_ok=True)
    file = path / LOCK_NAME
    check_writable(file)
    lock = FileLock(file, thread_local=False)
    busy = f"another run is writing to {str(path)!r}; wait for it to end, or choose another folder"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OutputError(busy) from None
    except NotImplementedError:
        raise OutputError(
            f"cannot lock {str(path)!r}: its file system has no `flock`; choose a folder on "
            "another, or upgrade the package filelock"
        ) from None
    with ExitStack() as held:
        held.callback(lock.release)
        if not file.exists():  # its last holder has just removed it, so it keeps no one out
            raise OutputError(busy)
        held.callback(file.unlink, missing_ok=True)  # before the release, while it is still ours
        remove_drafts(path)
        yield path
