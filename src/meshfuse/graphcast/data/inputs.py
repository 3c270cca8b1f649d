"""Opening data as it is delivered: files, folders, patterns, zip archives and remote stores."""

import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import xarray as xr

from meshfuse.files import PathLike
from meshfuse.graphcast.data.batches import split_by_member, with_stated_start
from meshfuse.graphcast.data.locations import files_in, matches
from meshfuse.graphcast.data.opening import Location, is_zip, open_datasets, shown
from meshfuse.graphcast.data.timing import with_time_coordinates
from meshfuse.graphcast.data.variable import Source
from meshfuse.graphcast.errors import InputError, listed

Given = PathLike | xr.Dataset


def _unpack(archive: Path, folder: Path) -> None:
    """netCDF's and GRIB's libraries read only plain files."""
    try:
        with zipfile.ZipFile(archive) as members:
            size = sum(member.file_size for member in members.infolist())
            if size > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"{shown(archive)} unpacks to {size / 2**30:,.1f} GiB, and the temporary "
                    f"folder has {free / 2**30:,.1f} free; set TMPDIR to a larger disk"
                )
            members.extractall(folder)
    # A RuntimeError stands for a password or an unknown method of compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"cannot unpack {shown(archive)}: {error}; download it again, or unpack it yourself"
        ) from error


class Inputs:
    """Lazy datasets, each with its name for messages. A file that is given twice is opened once.

    Archives are unpacked to temporary folders, which last until `close` or as long as this object.
    """

    def __init__(self, sources: Given | Iterable[Given]) -> None:
        given = [sources] if isinstance(sources, str | os.PathLike | xr.Dataset) else list(sources)
        self.sources: list[Source] = []
        self._opened: list[xr.Dataset] = []
        self._removals: list[weakref.finalize[..., Inputs]] = []
        self._seen: set[str] = set()
        for number, source in enumerate(given, 1):
            if isinstance(source, xr.Dataset):
                self._add(f"dataset {number}" if len(given) > 1 else "the dataset", source)
                continue
            for place in matches(source):
                for name, location in self._contents(place):
                    for dataset in open_datasets(location, name):
                        self._opened.append(dataset)
                        self._add(name, dataset)

    def __str__(self) -> str:
        return listed(dict.fromkeys(name for name, _ in self.sources), 3)

    def _add(self, name: str, dataset: xr.Dataset) -> None:
        dated = with_time_coordinates(with_stated_start(dataset), name)
        self.sources += [(name, part) for part in split_by_member(dated)]

    def _contents(self, place: Location) -> Iterator[tuple[str, Location]]:
        for location in [place] if isinstance(place, str) else files_in(place, shown(place)):
            identity = location if isinstance(location, str) else os.path.realpath(location)
            if identity in self._seen:
                continue
            self._seen.add(identity)
            if isinstance(location, str) or not is_zip(location):
                yield shown(location), location
                continue
            folder = Path(tempfile.mkdtemp(prefix="meshfuse-"))
            self._removals.append(weakref.finalize(self, shutil.rmtree, folder, True))
            _unpack(location, folder)
            for member in files_in(folder, shown(location)):
                yield shown(location / member.relative_to(folder)), member

    def close(self) -> None:
        for dataset in self._opened:
            dataset.close()
        for remove in self._removals:
            remove()
