"""A forecast's file, written one step at a time: netCDF, or Zarr for a name that ends in .zarr."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from meshfuse.extras import require_extra
from meshfuse.files import check_writable, drafted
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data.opening import is_zarr
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.variables import Frame

Write = Callable[[int, int, Frame], None]  # member, step from zero, and a batch of one on the CPU


@dataclass(frozen=True)
class Contents:
    task: Task
    domain: Domain
    members: int
    steps: int
    attributes: Mapping[str, str]

    def sizes(self, name: str) -> dict[str, int]:
        rows, columns = self.domain.grid.shape
        levels = {"level": len(self.task.levels)} if name in self.domain.upper_air else {}
        return {"batch": self.members, "time": self.steps, **levels, "lat": rows, "lon": columns}

    @property
    def bytes(self) -> int:
        return sum(4 * int(np.prod([*self.sizes(name).values()])) for name in self.task.targets)

    def coordinates(self) -> xr.Dataset:
        leads = (np.arange(1, self.steps + 1) * self.task.step).astype("timedelta64[ns]")
        coordinates: dict[str, Any] = {
            "time": xr.Variable("time", leads, encoding={"units": "hours", "dtype": "int64"}),
            "lat": ("lat", self.domain.grid.lat, {"units": "degrees_north"}),
            "lon": ("lon", self.domain.grid.lon, {"units": "degrees_east"}),
        }
        if self.domain.upper_air.intersection(self.task.targets):
            coordinates["level"] = ("level", np.array(self.task.levels, np.int32), {"units": "hPa"})
        return xr.Dataset(coords=coordinates, attrs=self.attributes)


def _wants_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr"


def check_output(path: Path) -> None:
    require_extra("graphcast", "zarr" if _wants_zarr(path) else "netCDF4")
    check_writable(path, folder=_wants_zarr(path))
    if path.suffix.lower() in (".grib", ".grb", ".grib2", ".grb2"):
        raise InputError(f"cannot write {str(path)!r}: forecasts are written as netCDF or Zarr")
    if path.is_dir() and not is_zarr(path) and any(path.iterdir()):
        raise InputError(f"cannot write {str(path)!r}: it is a folder, and no Zarr store")


@contextmanager
def _as_os_error() -> Iterator[None]:
    """netCDF's library reports a full disk as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"cannot write the forecast; is the disk full? {error}") from error


@contextmanager
def _netcdf(path: Path, contents: Contents) -> Iterator[dict[str, Any]]:
    import netCDF4

    contents.coordinates().to_netcdf(path, engine="netcdf4")
    file = netCDF4.Dataset(path, "a")
    try:
        file.set_fill_off()
        file.createDimension("batch", contents.members)
        yield {
            name: file.createVariable(name, "f4", tuple(contents.sizes(name)), contiguous=True)
            for name in sorted(contents.task.targets)
        }
    finally:
        with _as_os_error():
            file.close()


@contextmanager
def _zarr(path: Path, contents: Contents) -> Iterator[dict[str, Any]]:
    import zarr

    contents.coordinates().to_zarr(path, zarr_format=2, consolidated=False)
    group, arrays = zarr.open_group(path, mode="r+", zarr_format=2), {}
    for name in sorted(contents.task.targets):
        dims, shape = zip(*contents.sizes(name).items(), strict=True)
        arrays[name] = group.create_array(
            name,
            shape=shape,
            chunks=(*[1] * (len(shape) - 2), *shape[-2:]),
            dtype="f4",
            fill_value=np.nan,
            attributes={"_ARRAY_DIMENSIONS": list(dims)},
        )
    yield arrays
    zarr.consolidate_metadata(str(path), zarr_format=2)


@contextmanager
def open_output(path: Path, contents: Contents) -> Iterator[Write]:
    """`path` appears only when the block ends without error."""
    free = shutil.disk_usage(path.parent).free
    if contents.bytes > free:
        raise InputError(
            f"the forecast takes {contents.bytes / 2**30:,.1f} GiB, and the disk of {str(path)!r} "
            f"has {free / 2**30:,.1f} free"
        )
    create = _zarr if _wants_zarr(path) else _netcdf
    with drafted(path, folder=_wants_zarr(path)) as draft, create(draft, contents) as arrays:

        def write(member: int, step: int, frame: Frame) -> None:
            for name, array in arrays.items():
                values = frame[name].numpy().reshape(array.shape[2:])
                with _as_os_error():
                    array[member, step] = values

        yield write
