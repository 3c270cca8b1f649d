"""One variable of one file, whatever its axes are called and however they are ordered."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from meshfuse.arrays import Doubles, Singles
from meshfuse.graphcast.data import conventions, timing
from meshfuse.graphcast.data.conventions import find_coordinate
from meshfuse.graphcast.data.levels import in_hectopascals, level_coordinate, why_not_pressure
from meshfuse.graphcast.data.opening import cause_of, read_errors
from meshfuse.graphcast.data.regridding import Resampling, native_grid
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid

MAX_FIELD_POINTS = 200_000_000

# A record describes one stored field, with all its levels.
RECORD = np.dtype(
    [
        ("time", "M8[s]"),
        ("start", "M8[s]"),  # of the window that ends at `time`; NaT if the file does not say
        ("lead", "m8[s]"),
        ("release", "i1"),
        ("slot", "i8"),  # its place in the piece's flattened `slot_dims`
        ("piece", "i4"),  # the piece's place among those of its variable
    ]
)
Records = NDArray[Any]


def _to_minutes(values: NDArray[Any]) -> NDArray[Any]:
    """Times that were stored as floats are off by a little."""
    return pd.Index(values).round("min").as_unit("s").to_numpy()


class Piece:
    def __init__(self, dataset: xr.Dataset, key: Hashable, source: str, has_levels: bool) -> None:
        self.name, self.source, self.what = str(key), source, f"{key} in {source}"
        self.dataset, self.array = dataset, dataset[key]
        array = self.array
        if array.dtype.kind not in "fiub":
            raise InputError(f"{self.what} does not hold numbers")
        if not array.size:
            raise InputError(f"{self.what} is empty")
        self.lat_dim, self.lat = self._axis(find_coordinate(array, conventions.LATITUDE))
        self.lon_dim, self.lon = self._axis(find_coordinate(array, conventions.LONGITUDE))
        if (points := len(self.lat) * len(self.lon)) > MAX_FIELD_POINTS:
            raise InputError(f"{self.what} has {points:,} points, past {MAX_FIELD_POINTS:,}")
        level = level_coordinate(array) if has_levels else None
        self.level_dim, self.levels = self._axis(level)
        if level is not None:
            if reason := why_not_pressure(array, level):
                raise InputError(
                    f"the axis {level.name!r} of {self.what} is not pressure: {reason}. "
                    "Interpolate the data to pressure levels, and give those the units hPa"
                )
            self.levels = in_hectopascals(level, self.levels)
        self.member_dim = next((dim for dim in array.dims if dim in conventions.MEMBER), None)
        self.members = self._member_labels()
        self.clock = timing.valid_times(array)
        clock_dims = () if self.clock is None else self.clock.dims
        self.time_dims = [dim for dim in clock_dims if dim != self.member_dim]
        self.slot_dims = self.time_dims + [dim for dim in array.dims if dim == conventions.RELEASE]
        self._slot_shape = [array.sizes[dim] for dim in self.slot_dims]
        known = {self.lat_dim, self.lon_dim, self.level_dim, self.member_dim, *self.slot_dims}
        self.other_dims = [dim for dim in array.dims if dim not in known]
        for dim in self.other_dims:
            if array.sizes[dim] != 1:
                raise InputError(self._why_unknown(dim))

    def _member_labels(self) -> list[Hashable]:
        """Empty if the values are those of every member."""
        count = self.array.sizes.get(self.member_dim, 1)
        for name in (name for name in conventions.MEMBER if name in self.array.coords):
            labels = np.atleast_1d(self.array[name].values).tolist()
            if (
                set(self.array[name].dims) == {self.member_dim} - {None}
                and len(set(labels)) == count
            ):
                return labels
        return list(range(count)) if count > 1 else []

    def number_of(self, member: Hashable) -> Hashable | None:
        """The member's number in its ensemble, which a batch of several starts repeats."""
        for name in conventions.MEMBER[1:]:
            numbers = self.array.coords.variables.get(name)
            if numbers is not None and numbers.dims == (self.member_dim,):
                return numbers.values.tolist()[self._place_of(member)]
        return None

    def holds(self, member: Hashable) -> bool:
        return not self.members or member in self.members

    def _place_of(self, member: Hashable) -> int:
        return self.members.index(member) if member in self.members else 0

    def _why_unknown(self, dim: Hashable) -> str:
        if dim == "time":
            return (
                f"{self.what} has no dates, which the clock and the sun depend on: 'time' must "
                "hold dates of the standard calendar, or come with a 'datetime' coordinate"
            )
        return (
            f"{self.what} has an axis {dim!r} of {self.array.sizes[dim]}, which is not known as "
            "latitude, longitude, pressure level, time or ensemble member"
        )

    def _axis(self, coordinate: xr.DataArray | None) -> tuple[Hashable | None, Doubles]:
        if coordinate is None:
            return None, np.zeros(0)
        is_spatial = coordinate.name not in conventions.LEVEL
        if coordinate.ndim > 1 or (is_spatial and coordinate.dims == ("values",)):
            raise InputError(f"{self.what} is not on a regular latitude-longitude grid")
        if coordinate.dtype.kind not in "fiu" or not coordinate.size:
            raise InputError(f"the coordinate {coordinate.name} of {self.what} holds no numbers")
        values = np.atleast_1d(coordinate.values).astype(np.float64)
        return next(iter(coordinate.dims), None), values

    @cached_property
    def grid(self) -> Grid | None:
        """None for a variable that is the same along a whole axis."""
        if not (len(self.lat) and len(self.lon)):
            return None
        return native_grid(self.lat, self.lon, self.what)

    @property
    def units(self) -> str:
        """Empty if the file gives none."""
        default = "m" if self.name.lower() in conventions.HEIGHTS else ""
        return str(self.array.attrs.get("units") or "").strip() or default

    def precision(self, spread: float) -> float:
        """The step to which packing has rounded a field whose values span `spread`."""
        bits = int(self.array.attrs.get("GRIB_bitsPerValue", 0))
        is_packed = np.dtype(self.array.encoding.get("dtype", float)).kind in "iu"
        step = abs(float(self.array.encoding.get("scale_factor", 1))) if is_packed else 0.0
        return step + (spread * 2.0 ** (1 - bits) if bits else 0.0)

    def _by_slot(self, values: xr.Variable, member: Hashable) -> NDArray[Any]:
        places = dict.fromkeys(set(values.dims) - set(self.slot_dims), 0)
        if self.member_dim in places:
            places[self.member_dim] = self._place_of(member)
        sizes = dict(zip(self.slot_dims, self._slot_shape, strict=True))
        return values.isel(places).set_dims(sizes).values.ravel()

    def records(
        self, member: Hashable, window: tuple[xr.Variable, xr.Variable] | None = None
    ) -> Records:
        """One for each field of this member. `window` is the start and end of accumulations."""
        if self.clock is None:
            raise InputError(self._why_unknown("time"))
        records = np.zeros(int(np.prod(self._slot_shape)), RECORD)
        start, end = window or (xr.Variable((), timing.NO_TIME), self.clock)
        lead = timing.leads(self.array, self.clock)
        for name, values in {"time": end, "start": start, "lead": lead}.items():
            records[name] = _to_minutes(self._by_slot(values, member))
        # A window may end after the time that labels it, and a forecast's lead is then longer.
        shift = records["time"] - _to_minutes(self._by_slot(self.clock, member))
        records["lead"] += shift * records["lead"].astype(bool)
        records["release"] = self._by_slot(timing.releases(self.array), member)
        records["slot"] = np.arange(len(records))
        if len(self.time_dims) == 2:  # starts by steps: the first and last forecast may be cut
            ends = np.unique(records["slot"].reshape(self._slot_shape)[[0, -1]])
            records = np.delete(records, [slot for slot in ends if self.is_blank(slot)])
        self._require_distinct(records)
        return records

    def _require_distinct(self, records: Records) -> None:
        """GRIB may repeat a message, and releases may be unlabelled. An axis of time may not."""
        is_odd = np.isnat(records["time"])
        if "message" not in self.slot_dims and conventions.RELEASE not in self.slot_dims:
            keys = {name: records[name] for name in ("time", "start", "lead", "release")}
            is_odd |= pd.DataFrame(keys).duplicated().to_numpy()
        if is_odd.any():
            odd = listed(pd.DatetimeIndex(records["time"][is_odd]), 3)
            raise InputError(f"{self.what} has repeated or missing times: {odd}; keep each once")

    def is_blank(self, slot: int) -> bool:
        levels = range(max(len(self.levels), 1))  # a mask may cover a whole level
        return all(np.isnan(self._load(None, slot, [level])).all() for level in levels)

    def static_records(self) -> Records:
        """For a static field, one for each release. A store may span more years than it fills."""
        count = self.array.sizes.get(conventions.RELEASE, 1)
        last = int(np.prod(self._slot_shape)) // count - 1
        tries = dict.fromkeys(last * eighths // 8 for eighths in (0, 4, 6, 2, 8))
        records = np.zeros(count, RECORD)
        for release in range(count):
            slots = [time * count + release for time in tries]
            filled = (slot for slot in slots if not last or not self.is_blank(slot))
            records["slot"][release] = next(filled, release)
        records["release"] = self._by_slot(timing.releases(self.array), None)[records["slot"]]
        if self.clock is not None:
            lead = self._by_slot(timing.leads(self.array, self.clock), None)
            records["lead"] = lead[records["slot"]]
        return records

    def position_of(self, level: int) -> int | None:
        matches = np.flatnonzero(abs(self.levels - level) < 1e-3)
        return int(matches[0]) if len(matches) else None

    def _load(self, member: Hashable, slot: int, levels: Sequence[int | None]) -> Singles:
        when = np.unravel_index(slot, self._slot_shape)
        selection: dict[Hashable, object] = dict(zip(self.slot_dims, map(int, when), strict=True))
        selection |= dict.fromkeys(self.other_dims, 0)
        selection |= {self.member_dim: self._place_of(member), self.level_dim: list(levels)}
        selection.pop(None, None)
        try:
            field = self.array.variable.isel(selection).load()
        except read_errors() as error:
            raise InputError(f"cannot read {self.what}: {cause_of(error)}") from error
        axes = (self.level_dim, self.lat_dim, self.lon_dim)
        values = field.transpose(*(dim for dim in axes if dim is not None)).values
        values = values.reshape([field.sizes.get(dim, 1) for dim in axes])
        # Picking levels has made a copy. Without one, a frame would share a user's dataset.
        return values.astype(np.float32, copy=self.level_dim is None)

    def read(self, grid: Grid, member: Hashable, slot: int, levels: Sequence[int]) -> Singles:
        """[levels, lat, lon] on `grid`, with length one along an axis that the file lacks."""
        values = self._load(member, slot, [self.position_of(level) for level in levels])
        if self.lat_dim is not None:
            values = Resampling.between(self.lat, grid.lat, periodic=False).apply(values, -2)
        if self.lon_dim is not None:
            values = Resampling.between(self.lon, grid.lon, periodic=True).apply(values, -1)
        return values
