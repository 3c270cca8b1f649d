"""A forecast's file, written one step at a time: netCDF, or Zarr for a name that ends in .zarr."""

import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse import __version__
from meshfuse.extras import require_extra
from meshfuse.files import check_writable, drafted
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data.opening import is_zarr, open_datasets
from meshfuse.graphcast.errors import InputError, as_os_error, listed
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.variables import Frame

Write = Callable[[int, int, Frame], None]  # entry, step from zero, and a batch of one on the CPU

_SOURCE = "GraphCast, run by meshfuse"


@dataclass(frozen=True)
class Contents:
    task: Task
    domain: Domain
    starts: Sequence[pd.Timestamp]  # of each entry of the batch
    members: Sequence[Hashable | None]  # of each entry; None if the input is no ensemble
    steps: int
    weights: str  # their checksum

    @property
    def attributes(self) -> dict[str, str]:
        starts = self.starts if len(set(self.starts)) > 1 else self.starts[:1]
        return {
            "source": f"{_SOURCE} {__version__}",
            "forecast_reference_time": " ".join(start.isoformat() for start in starts),
            "weights_checksum": self.weights,
        }

    def sizes(self, name: str) -> dict[str, int]:
        rows, columns = self.domain.grid.shape
        levels = {"level": len(self.task.levels)} if name in self.domain.upper_air else {}
        batch = len(self.starts)
        return {"batch": batch, "time": self.steps, **levels, "lat": rows, "lon": columns}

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
        if self.labels:
            starts = pd.DatetimeIndex(self.starts).as_unit("ns")
            coordinates["forecast_reference_time"] = ("batch", starts)
            coordinates["member"] = ("batch", [0 if m is None else m for m in self.members])
        return xr.Dataset(coords=coordinates, attrs=self.attributes)

    @property
    def labels(self) -> dict[str, str]:
        """CF's attribute that names the batch's coordinates. A lone forecast has none."""
        is_lone = list(self.members) == [None]
        return {} if is_lone else {"coordinates": "forecast_reference_time member"}

    def objection(self, path: Path) -> str | None:
        """Why `path` is no earlier forecast of this problem. Its length and input may differ."""
        try:
            earlier, *_ = open_datasets(path)
        except InputError:
            return "it is no forecast"
        with earlier:
            attributes, ours = earlier.attrs, self.coordinates()
            if not str(attributes.get("source")).startswith(_SOURCE):
                return "it is no forecast of meshfuse"
            starts = str(attributes.get("forecast_reference_time")).split()
            if set(starts) != {start.isoformat() for start in self.starts}:
                return f"it is a forecast from another start, {listed(starts, 3)}"
            if attributes.get("weights_checksum", self.weights) != self.weights:
                return "it is another model's forecast"
            if set(earlier.data_vars) != set(self.task.targets) or _has_groups(path):
                return "it holds other data than this forecast would"
            if any(earlier.sizes.get(axis) != ours.sizes[axis] for axis in ("lat", "lon")):
                return "it is a forecast on another grid"
            has_others = "member" in earlier.coords and "member" in ours.coords
            has_others = has_others and not earlier["member"].equals(ours["member"])
            if has_others or earlier.sizes.get("batch") != len(self.starts):
                return "it is a forecast of other members"
        return None

    def is_in_first_release(self, path: Path) -> bool:
        """Whether `path` is this problem's forecast, from before outputs named their weights."""
        if not path.exists() or self.objection(path):
            return False
        with open_datasets(path)[0] as earlier:
            return "weights_checksum" not in earlier.attrs


def _has_groups(path: Path) -> bool:
    """xarray opens only the root of a file or a store."""
    if path.is_dir():
        return any(is_zarr(part) for part in path.iterdir())
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return bool(file.groups)


def wants_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr"


def check_format(path: Path) -> None:
    require_extra("graphcast", "zarr" if wants_zarr(path) else "netCDF4")
    check_writable(path, folder=wants_zarr(path))
    if path.suffix.lower() in (".grib", ".grb", ".grib2", ".grb2"):
        raise InputError(f"cannot write {str(path)!r}: forecasts are written as netCDF or Zarr")
    if path.is_dir() and not is_zarr(path) and any(path.iterdir()):
        raise InputError(f"cannot write {str(path)!r}: it is a folder, and no Zarr store")


@contextmanager
def _netcdf(path: Path, draft: Path, contents: Contents) -> Iterator[dict[str, Any]]:
    import netCDF4

    with as_os_error(path):
        contents.coordinates().reset_coords().to_netcdf(draft, engine="netcdf4")
        file = netCDF4.Dataset(draft, "a")
    try:
        with as_os_error(path):
            file.set_fill_off()
            if "batch" not in file.dimensions:
                file.createDimension("batch", len(contents.starts))
            arrays = {
                name: file.createVariable(name, "f4", tuple(contents.sizes(name)), contiguous=True)
                for name in sorted(contents.task.targets)
            }
            for array in arrays.values():
                array.setncatts(contents.labels)
        yield arrays
    finally:
        with as_os_error(path):
            file.close()


@contextmanager
def _zarr(path: Path, contents: Contents) -> Iterator[dict[str, Any]]:
    import zarr

    contents.coordinates().reset_coords().to_zarr(path, zarr_format=2, consolidated=False)
    group, arrays = zarr.open_group(path, mode="r+", zarr_format=2), {}
    for name in sorted(contents.task.targets):
        dims, shape = zip(*contents.sizes(name).items(), strict=True)
        arrays[name] = group.create_array(
            name,
            shape=shape,
            chunks=(*[1] * (len(shape) - 2), *shape[-2:]),
            dtype="f4",
            fill_value=np.nan,
            attributes={"_ARRAY_DIMENSIONS": list(dims), **contents.labels},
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
    with (
        drafted(path, folder=wants_zarr(path)) as draft,
        _zarr(draft, contents) if wants_zarr(path) else _netcdf(path, draft, contents) as arrays,
    ):

        def write(entry: int, step: int, frame: Frame) -> None:
            for name, array in arrays.items():
                values = frame[name].numpy().reshape(array.shape[2:])
                with as_os_error(path):
                    array[entry, step] = values

        yield write
