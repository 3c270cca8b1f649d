"""netCDF and Zarr, as arrays that are made at their full size and then filled in any order."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from meshfuse.extras import require_extra
from meshfuse.files import check_writable
from meshfuse.graphcast.data.opening import is_zarr
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.writing.contents import Contents

Place = tuple[int, ...]  # along the axes of a layout


def wants_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr"


def check_format(path: Path) -> None:
    require_extra("graphcast", "zarr" if wants_zarr(path) else "netCDF4")
    check_writable(path, folder=wants_zarr(path))
    if path.suffix.lower() in (".grib", ".grb", ".grib2", ".grb2"):
        raise InputError(f"cannot write {str(path)!r}: forecasts are written as netCDF or Zarr")
    if path.is_dir() and not is_zarr(path) and any(path.iterdir()):
        raise InputError(f"cannot write {str(path)!r}: it is a folder, and no Zarr store")


def to_disk(files: Iterable[Path]) -> None:
    """Wait until these files would outlast a power cut."""
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


class NetCDF:
    """The arrays are contiguous. So once each has been written to, further writes change none of
    HDF5's own records, and a run that is killed leaves a file that opens.
    """

    @staticmethod
    def create(path: Path, contents: Contents) -> None:
        import netCDF4

        contents.coordinates().to_netcdf(path, engine="netcdf4")
        with netCDF4.Dataset(path, "a") as file:
            for name in contents.task.targets:
                for dim, size in contents.sizes(name).items():
                    if dim not in file.dimensions:
                        file.createDimension(dim, size)
                # Without False, the first write would fill the whole array.
                array = file.createVariable(
                    name, "f4", tuple(contents.sizes(name)), contiguous=True, fill_value=False
                )
                array.setncatts(contents.attributes_of(name))
                if name in contents.domain.masks:
                    array.setncattr("missing_value", np.float32(np.nan))

    def __init__(self, path: Path) -> None:
        import netCDF4

        self._path, self._file = path, netCDF4.Dataset(path, "a")
        self._file.set_auto_maskandscale(False)
        self.arrays: Any = self._file.variables

    def flush(self, names: Iterable[str], places: Iterable[Place]) -> list[Path]:
        """Hand all writes to the operating system. Returns the files that hold these fields."""
        self._file.sync()
        return [self._path]

    def close(self) -> None:
        self._file.close()


class Zarr:
    """Of format 2, with a chunk for each field."""

    @staticmethod
    def create(path: Path, contents: Contents) -> None:
        import zarr

        contents.coordinates().to_zarr(path, zarr_format=2, consolidated=False)
        group = zarr.open_group(path, mode="r+", zarr_format=2)
        for name in contents.task.targets:
            dims, shape = zip(*contents.sizes(name).items(), strict=True)
            group.create_array(
                name,
                shape=shape,
                chunks=(*[1] * (len(shape) - 2), *shape[-2:]),
                dtype="f4",
                fill_value=np.nan,
                attributes={"_ARRAY_DIMENSIONS": list(dims), **contents.attributes_of(name)},
            )
        zarr.consolidate_metadata(str(path), zarr_format=2)
        to_disk(filter(Path.is_file, path.rglob("*")))

    def __init__(self, path: Path) -> None:
        import zarr

        self._path = path
        self.arrays: Any = dict(zarr.open_group(path, mode="r+", zarr_format=2).arrays())

    def flush(self, names: Iterable[str], places: Iterable[Place]) -> list[Path]:
        """Each write has closed its files. Returns the files that hold these fields."""
        chunks = (
            self._path / name / ".".join(map(str, (*place, *level, 0, 0)))
            for name, place in itertools.product(names, places)
            for level in np.ndindex(self.arrays[name].shape[len(place) : -2])
        )
        return list(filter(Path.exists, chunks))  # a level that is masked everywhere has no file

    def close(self) -> None:
        """A store holds nothing open."""
