"""Opening netCDF, Zarr and GRIB lazily, whatever the file is called."""

import warnings
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.io import netcdf_file

from meshfuse.extras import require_extra
from meshfuse.graphcast.errors import InputError

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")
_NETCDF_SIGNATURES = (b"CDF", b"\x89HDF")
_GRIB_HEADER_BYTES = 1024  # a bulletin's heading may come first


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _ZARR_MARKERS)


def _require_whole(path: Path, dataset: xr.Dataset, version: int) -> None:
    """netCDF's library reads zeros past a classic file's end. SciPy's checks versions 1 and 2."""
    stored = (v.size * np.dtype(v.encoding["dtype"]).itemsize for v in dataset.variables.values())
    is_whole = path.stat().st_size > sum(stored)
    if is_whole and version in (1, 2):
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                netcdf_file(path, mmap=True).close()
        except ValueError:
            is_whole = False
    if not is_whole:
        raise ValueError("it is cut short")


def _open(path: Path) -> list[xr.Dataset]:
    if path.is_dir():
        if not is_zarr(path):
            raise ValueError("it is a folder, and no Zarr store")
        require_extra("graphcast", "zarr")
        consolidated = (path / ".zmetadata").exists()
        store = xr.open_dataset(
            path, engine="zarr", consolidated=consolidated, decode_timedelta=True, cache=False
        )
        return [store]
    with path.open("rb") as file:
        start = file.read(_GRIB_HEADER_BYTES)
    if start.startswith(_NETCDF_SIGNATURES):
        if not start.startswith((b"CDF\x01", b"CDF\x02")):  # which SciPy reads too
            require_extra("graphcast", "netCDF4")
        dataset = xr.open_dataset(path, decode_timedelta=True, cache=False)
        if start.startswith(b"CDF"):
            _require_whole(path, dataset, start[3])
        return [dataset]
    if b"GRIB" in start:
        require_extra("graphcast", "cfgrib")
        from meshfuse.graphcast.data.grib import open_grib

        return open_grib(path)
    if start.startswith(b"PK"):
        raise ValueError("it is a zip archive; unpack it, and pass each file in it")
    raise ValueError("it is not netCDF, Zarr or GRIB")


def open_datasets(path: Path) -> list[xr.Dataset]:
    """One dataset, or for GRIB several."""
    try:
        return _open(path)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except (ValueError, EOFError, KeyError) as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error
