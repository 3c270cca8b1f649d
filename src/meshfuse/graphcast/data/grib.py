"""GRIB files as lazy datasets, in which every message keeps its own lead, window and release.

cfgrib's datasets are cubes over start and step. They drop an accumulation's window, and of two
messages for one time they keep only the first. So cfgrib only finds and decodes the messages here,
and they are laid out along an axis `message`, in CF's terms.
"""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from cfgrib.messages import FileStream
from eccodes import GribInternalError
from xarray.backends import BackendArray
from xarray.core import indexing

from meshfuse.arrays import Doubles, Singles

_CELL_METHODS = {"accum": "time: sum", "avg": "time: mean"}
_LEVEL_UNITS = {"isobaricInhPa": "hPa", "isobaricInPa": "Pa"}
_MISSING = float(np.finfo(np.float32).max)


class _Kind(NamedTuple):
    """What the messages of one dataset share."""

    name: str
    units: str
    level_type: str
    step_type: str
    member: int | None
    grid: str  # a checksum


class _When(NamedTuple):
    valid: datetime
    base: datetime  # when the forecast began
    start: datetime  # of the window, which ends at `valid`
    release: str


class _Message(NamedTuple):
    when: _When
    address: Any  # in the `FileStream`
    bits: int


def _moment(day: int, time: int) -> datetime:
    return datetime(day // 10000, day // 100 % 100, day % 100, time // 100, time % 100)


def _kind(message: Any) -> _Kind:
    name = message.get("cfVarName", "unknown")
    return _Kind(
        message["shortName"] if name in ("undef", "unknown") else name,
        message["units"],
        message["typeOfLevel"],
        message["stepType"],
        message.get("number:int"),
        message["md5GridSection"],
    )


def _when(message: Any) -> _When:
    base = _moment(message["dataDate:int"], message["dataTime:int"])
    valid = _moment(message["validityDate:int"], message["validityTime:int"])
    first, last = message["startStep:int"], message["endStep:int"]
    # The steps may be in any unit, and their ratio is in none.
    start = base + (valid - base) * first / last if last else valid
    return _When(valid, base, start, message.get("experimentVersionNumber:str", ""))


def _in_rows(message: Any, key: str) -> Doubles:
    """[lat, lon], from the message's own order of points."""
    rows, columns, points = message["Nj"], message["Ni"], np.asarray(message[key])
    by_column = message["jPointsAreConsecutive"]
    lines = points.reshape((columns, rows) if by_column else (rows, columns))
    if key == "values" and message.get("alternativeRowScanning"):
        lines[1::2] = lines[1::2, ::-1]
    return lines.T if by_column else lines


def _axes(message: Any) -> dict[str, xr.Variable]:
    if message["gridType"] not in ("regular_ll", "regular_gg"):
        # This is refused later, and only if the task needs the variable.
        return dict.fromkeys(("latitude", "longitude"), xr.Variable("values", [np.nan]))
    return {
        "latitude": xr.Variable("latitude", _in_rows(message, "latitudes")[:, 0].copy()),
        "longitude": xr.Variable("longitude", _in_rows(message, "longitudes")[0].copy()),
    }


class _Values(BackendArray):
    """[message, level, lat, lon], decoded on demand. `addresses` is [level][message]."""

    def __init__(self, stream: Any, addresses: list[list[Any]], grid: tuple[int, ...]) -> None:
        self.stream, self.addresses = stream, addresses
        self.shape, self.dtype = (len(addresses[0]), len(addresses), *grid), np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _decode(self, address: Any) -> Singles:
        try:
            message = self.stream[address]
            message["missingValue"] = _MISSING
            values = _in_rows(message, "values").astype(np.float32)
        except (GribInternalError, EOFError) as error:
            raise ValueError(str(error)) from error
        values[values == _MISSING] = np.nan
        return values

    def _read(self, key: tuple[Any, ...]) -> Singles:
        times, levels = (np.arange(self.shape[axis])[key[axis]] for axis in (0, 1))
        fields = [
            self._decode(self.addresses[level][time])[key[2]][..., key[3]]
            for time in times.ravel()
            for level in levels.ravel()
        ]
        return np.stack(fields).reshape(*times.shape, *levels.shape, *fields[0].shape)


def _dataset(
    stream: Any, kind: _Kind, levels: dict[float, list[_Message]], axes: dict[str, xr.Variable]
) -> xr.Dataset:
    """Of levels that all have messages for the same times."""
    whens = [message.when for message in next(iter(levels.values()))]
    valid, base, start = (np.array([w[at] for w in whens], "datetime64[ns]") for at in range(3))
    grid = {axis.dims[0]: axis.size for axis in axes.values()}
    addresses = [[message.address for message in messages] for messages in levels.values()]
    values = indexing.LazilyIndexedArray(_Values(stream, addresses, tuple(grid.values())))
    bits = min(message.bits for messages in levels.values() for message in messages)
    attributes = {"units": kind.units, "GRIB_bitsPerValue": bits}
    level_units = {"units": _LEVEL_UNITS.get(kind.level_type, kind.level_type)}
    coordinates: dict[str, Any] = axes | {
        "valid_time": xr.Variable("message", valid),
        "step": xr.Variable("message", valid - base),
        "expver": xr.Variable("message", [when.release for when in whens]),
        kind.level_type: xr.Variable(kind.level_type, list(levels), level_units),
    }
    if kind.member is not None:
        coordinates["number"] = kind.member
    if kind.step_type in _CELL_METHODS:
        attributes["cell_methods"] = _CELL_METHODS[kind.step_type]
        coordinates["valid_time"].attrs["bounds"] = "window"
        coordinates["window"] = (("message", "ends"), np.stack([start, valid], 1))
    variable = xr.Variable(("message", kind.level_type, *grid), values, attributes)
    dataset = xr.Dataset({kind.name: variable}, coordinates)
    return dataset.isel(message=0) if len(whens) == 1 else dataset


def open_grib(path: Path) -> list[xr.Dataset]:
    """One dataset for each variable, kind of level, member and grid. Damage is a `ValueError`."""
    stream = FileStream(str(path), errors="raise")
    found: dict[_Kind, dict[float, list[_Message]]] = defaultdict(lambda: defaultdict(list))
    grids: dict[str, dict[str, xr.Variable]] = {}
    try:
        for address, message in stream.items():
            kind = _kind(message)
            if kind.grid not in grids:
                grids[kind.grid] = _axes(message)
            entry = _Message(_when(message), address, message.get("bitsPerValue", 0))
            found[kind][message.get("level:float", 0.0)].append(entry)
    except GribInternalError as error:
        raise ValueError(str(error)) from error
    datasets = []
    for kind, levels in found.items():
        alike: dict[tuple[_When, ...], dict[float, list[_Message]]] = defaultdict(dict)
        for level, messages in levels.items():
            messages.sort(key=lambda message: message.when)
            alike[tuple(message.when for message in messages)][level] = messages
        datasets += [_dataset(stream, kind, group, grids[kind.grid]) for group in alike.values()]
    return datasets
