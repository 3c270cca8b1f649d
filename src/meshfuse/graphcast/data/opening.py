"""Opening netCDF, Zarr and GRIB lazily, whatever the file is called."""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.io import netcdf_file

from meshfuse.extras import require_extra
from meshfuse.graphcast.errors import InputError

Location = Path | str  # a string is the URL of a Zarr store

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")
_NETCDF_SIGNATURES = (b"CDF", b"\x89HDF")
_GRIB_HEADER_BYTES = 1024  # a bulletin's heading may come first
_GRIB_SIGNATURE = re.compile(b"GRIB...[\x01\x02]", re.DOTALL)  # which ends in the edition
# A URL's password and its query, which may hold a token.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")


def shown(location: Location) -> str:
    """For a message."""
    return repr(str(location) if isinstance(location, Path) else _SECRETS.sub("", location))


def read_errors() -> tuple[type[Exception], ...]:
    """What the libraries of the formats raise for damage, and HTTP's for a failed request."""
    http = sys.modules.get("aiohttp")  # fsspec imports it for the first such request
    return (
        OSError,
        RuntimeError,
        ValueError,
        EOFError,
        KeyError,
        *([http.ClientError] if http else []),
    )


def cause_of(error: Exception) -> str:
    return _SECRETS.sub("", str(getattr(error, "strerror", None) or error) or type(error).__name__)


def _header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_GRIB_HEADER_BYTES)


def is_zip(path: Path) -> bool:
    """By its content, since the Climate Data Store also sends archives under other names."""
    return _header(path).startswith(b"PK")


def holds_weather(path: Path) -> bool:
    start = _header(path)
    return start.startswith(_NETCDF_SIGNATURES) or bool(_GRIB_SIGNATURE.search(start))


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


def _open_remote(url: str) -> xr.Dataset:
    require_extra("graphcast", "zarr", "fsspec")
    try:
        # Without consolidated metadata xarray warns that it lists the store, which is only slower.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            store = xr.open_dataset(url, engine="zarr", decode_timedelta=True, cache=False)
    except ImportError as error:  # fsspec names the package that the protocol needs
        raise ValueError(str(error)) from error
    except FileNotFoundError as error:
        raise ValueError(
            "no Zarr store answers there; check the address, and download netCDF or GRIB first"
        ) from error
    if not store.variables:
        raise ValueError("it lists no variables; consolidate its metadata")
    return store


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
        raise ValueError("it is a zip archive; unpack it first")
    raise ValueError("it is not netCDF, Zarr or GRIB")


def open_datasets(location: Location, name: str | None = None) -> list[xr.Dataset]:
    """One dataset, or for GRIB several. `name` is what messages call it."""
    try:
        return [_open_remote(location)] if isinstance(location, str) else _open(location)
    except read_errors() as error:
        raise InputError(f"cannot read {name or shown(location)}: {cause_of(error)}") from error
