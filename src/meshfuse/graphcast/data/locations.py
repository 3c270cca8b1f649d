"""From what a user names, such as a folder or a pattern, to the files and stores that it means."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshfuse.files import PathLike
from meshfuse.graphcast.data.opening import Location, holds_weather, is_zarr
from meshfuse.graphcast.errors import InputError

_URL = re.compile(r"[a-z][a-z0-9+:]+://", re.I)
_LOCAL_URL = re.compile(r"(?:^|::)(?:file|local)://(.+)")  # fsspec also opens these
# A file with such a name is read even if it does not look like data, so that damage is reported.
_SUFFIXES = (".nc", ".nc4", ".grib", ".grb", ".grib2", ".grb2", ".zip")


def _data_below(folder: Path) -> Iterator[Path]:
    """Hidden files are passed over, and so are notes, checksums and the indexes of GRIB files."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            is_loop = folder.resolve().is_relative_to(path.resolve())
            yield from [path] if is_zarr(path) else [] if is_loop else _data_below(path)
        elif path.suffix.lower() in _SUFFIXES or holds_weather(path):
            yield path


def files_in(path: Path, name: str) -> list[Path]:
    """A file or a Zarr store itself, or all the data below a folder. `name` is for messages."""
    if not path.is_dir() or is_zarr(path):
        return [path]
    if found := list(_data_below(path)):
        return found
    raise InputError(f"{name} holds no netCDF, Zarr or GRIB; name the folder that has the data")


def matches(given: PathLike, folder: Path = Path()) -> list[Location]:
    """A URL or a path as it is, or what a pattern matches. Paths are relative to `folder`."""
    if isinstance(given, str) and _URL.match(given):
        return [given]
    pattern = os.path.expanduser(given)
    if (folder / pattern).exists() or glob.escape(pattern) == pattern:
        return [folder / pattern]
    if found := sorted(glob.glob(pattern, root_dir=folder, recursive=True)):
        return [folder / name for name in found]
    raise InputError(f"there is no file {str(folder / pattern)!r}")


def local_paths(given: Iterable[PathLike]) -> list[Path]:
    """The files and folders that no output may replace or lie in."""
    places = [place for each in given for place in matches(each)]
    urls = (_LOCAL_URL.search(place) for place in places if isinstance(place, str))
    paths = [place for place in places if isinstance(place, Path)]
    return paths + [Path(url[1]).expanduser() for url in urls if url]
