"""One variable of one file, whatever its axes are called and however they are ordered."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse.arrays import Doubles, Singles
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.regridding import Resampling, native_grid
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid

_MAX_HPA = 1100  # levels without units that go beyond it are in Pa
# ERA5 and its preliminary release in one file: at each time, one of them is NaN.
_RELEASE = "expver"
MAX_FIELD_POINTS = 200_000_000


def _coordinate(array: xr.DataArray, names: Sequence[str]) -> xr.DataArray | None:
    """The coordinate with one of these names or standard names; an axis before a scalar."""
    wanted = {name.lower() for name in names}
    found = [
        coordinate
        for name, coordinate in array.coords.items()
        if {str(name).lower(), str(coordinate.attrs.get("standard_name"))} & wanted
    ]
    return max(found, key=lambda coordinate: coordinate.ndim, default=None)


def level_coordinate(array: xr.DataArray) -> xr.DataArray | None:
    return _coordinate(array, conventions.LEVEL)


class Piece:
    def __init__(self, array: xr.DataArray, source: str, has_levels: bool) -> None:
        self.name, self.what = str(array.name), f"{array.name} in {source}"
        self.array = array
        if array.dtype.kind not in "fiub":
            raise InputError(f"{self.what} does not hold numbers")
        if not array.size:
            raise InputError(f"{self.what} is empty")
        self.lat_dim, self.lat = self._axis(_coordinate(array, conventions.LATITUDE))
        self.lon_dim, self.lon = self._axis(_coordinate(array, conventions.LONGITUDE))
        if (points := len(self.lat) * len(self.lon)) > MAX_FIELD_POINTS:
            raise InputError(f"{self.what} has {points:,} points, past {MAX_FIELD_POINTS:,}")
        level = level_coordinate(array) if has_levels else None
        self.level_dim, self.levels = self._axis(level)
        if level is not None:
            units = str(level.attrs.get("units", "")).lower()
            if units == "pa" or level.name == "isobaricInPa" or self.levels.max() > _MAX_HPA:
                self.levels = self.levels / 100
        self.member_dim = next((dim for dim in array.dims if dim in conventions.MEMBER), None)
        self.members = self._member_labels()
        self.clock = self._valid_times()
        clock_dims = () if self.clock is None else self.clock.dims
        self.time_dims = [dim for dim in clock_dims if dim != self.member_dim]
        known = {self.lat_dim, self.lon_dim, self.level_dim, self.member_dim, *self.time_dims}
        self.other_dims = [dim for dim in array.dims if dim not in known]
        for dim in self.other_dims:
            if array.sizes[dim] != 1 and dim != _RELEASE:
                raise InputError(self._why_unknown(dim))
        self._slots: dict[int, pd.Series] = {}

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

    def _valid_times(self) -> xr.DataArray | None:
        coords = self.array.coords
        dated = [
            name for name in (*conventions.VALID_TIME, "time", *self.array.dims) if name in coords
        ]
        dated = [name for name in dated if coords[name].dtype.kind == "M"]
        if not dated:
            return None
        times = coords[dated[0]]
        if dated[0] not in conventions.VALID_TIME:  # in a forecast's file, when the forecast began
            for lead in (coords[name] for name in conventions.LEAD_TIME if name in coords):
                times = times + lead if lead.dtype.kind == "m" else times
        return times

    @cached_property
    def grid(self) -> Grid | None:
        """None for a variable that is the same along a whole axis."""
        if not (len(self.lat) and len(self.lon)):
            return None
        return native_grid(self.lat, self.lon, self.what)

    def slots(self, member: Hashable) -> pd.Series:
        """For each time, its place in the flattened time axes."""
        if self.clock is None:
            raise InputError(self._why_unknown("time"))
        place = self._place_of(member) if self.member_dim in self.clock.dims else 0
        if place not in self._slots:
            own = self.clock.isel({self.member_dim: place}, missing_dims="ignore")
            times = pd.DatetimeIndex(own.values.ravel()).round("min").as_unit("s")
            slots = pd.Series(np.arange(len(times)), times)
            if own.ndim == 2:  # starts by steps: the first and the last forecast may be cut short
                ends = np.unique(slots.to_numpy().reshape(own.shape)[[0, -1]])
                slots = slots[~slots.isin([slot for slot in ends if self.is_blank(slot)])]
            if slots.index.hasnans or slots.index.has_duplicates:
                odd = slots.index[slots.index.duplicated() | slots.index.isna()]
                raise InputError(f"{self.what} has repeated or missing times: {listed(odd, 3)}")
            self._slots[place] = slots
        return self._slots[place]

    def is_blank(self, slot: int) -> bool:
        return bool(np.isnan(self._load(None, slot, [0])).all())

    def any_slot(self) -> int:
        """For a static field. A store may span more years than it fills."""
        last = int(np.prod([self.array.sizes[dim] for dim in self.time_dims])) - 1
        tries = dict.fromkeys(last * eighths // 8 for eighths in (0, 4, 6, 2, 8))
        return next((slot for slot in tries if not last or not self.is_blank(slot)), 0)

    def position_of(self, level: int) -> int | None:
        matches = np.flatnonzero(abs(self.levels - level) < 1e-3)
        return int(matches[0]) if len(matches) else None

    def _load(self, member: Hashable, slot: int, levels: Sequence[int | None]) -> Singles:
        when = np.unravel_index(slot, [self.array.sizes[dim] for dim in self.time_dims])
        selection: dict[Hashable, object] = dict(zip(self.time_dims, map(int, when), strict=True))
        selection |= {dim: 0 for dim in self.other_dims if dim != _RELEASE}
        selection |= {self.member_dim: self._place_of(member), self.level_dim: list(levels)}
        selection.pop(None, None)
        try:
            field = self.array.variable.isel(selection).load()
        except (OSError, RuntimeError, ValueError) as error:  # from the format's own library
            raise InputError(f"cannot read {self.what}: {error}") from error
        if _RELEASE in field.dims:
            field = field.reduce(np.fmax.reduce, _RELEASE)
        axes = (self.level_dim, self.lat_dim, self.lon_dim)
        values = field.transpose(*(dim for dim in axes if dim is not None)).values
        return values.reshape([field.sizes.get(dim, 1) for dim in axes]).astype(np.float32)

    def read(self, grid: Grid, member: Hashable, slot: int, levels: Sequence[int]) -> Singles:
        """[levels, lat, lon] on `grid`, with length one along an axis that the file lacks."""
        values = self._load(member, slot, [self.position_of(level) for level in levels])
        if self.lat_dim is not None:
            values = Resampling.between(self.lat, grid.lat, periodic=False).apply(values, -2)
        if self.lon_dim is not None:
            values = Resampling.between(self.lon, grid.lon, periodic=True).apply(values, -1)
        return values
