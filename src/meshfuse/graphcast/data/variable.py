"""One of the model's variables, found under any of its names and gathered from all files."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from meshfuse.arrays import Singles
from meshfuse.graphcast.data import conventions, overlaps, timing
from meshfuse.graphcast.data.levels import level_coordinate, why_not_pressure
from meshfuse.graphcast.data.piece import RECORD, Piece, Records
from meshfuse.graphcast.data.units import MODEL_UNITS, Conversion, are_equal, conversion
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import STATIC, UPPER_AIR

Source = tuple[str, xr.Dataset]  # with what to call it in messages
Level = int | None  # None for a variable without levels

# Past this, a value is a fill value that the file did not declare.
_LARGEST = 1e19


class Mask(NamedTuple):
    """Where a variable has no values at any time, as sea-surface temperature has none on land."""

    missing: NDArray[np.bool_]  # [levels, lat, lon]
    time: pd.Timestamp | None  # of the field that it was taken from


def _has_levels(name: str, array: xr.DataArray) -> bool:
    level = level_coordinate(array)
    if level is None or level.size > 1:
        return level is not None
    if name in STATIC and why_not_pressure(array, level):
        return False  # ECMWF stores the surface's geopotential on model level 1
    # A file of one level gives that level to all its variables, those of the surface too.
    is_ambiguous = name not in conventions.ALIASES or array.name in ("z", "geopotential")
    return name in UPPER_AIR or is_ambiguous


def _find_piece(name: str, source: str, dataset: xr.Dataset) -> Piece | None:
    for spelling in (name, *conventions.ALIASES.get(name, ())):
        for key in (spelling, spelling.upper()):
            if key in dataset.variables and (key == name or key not in dataset.dims):
                has_levels = _has_levels(name, dataset[key])
                if name not in conventions.ALIASES or has_levels == (name in UPPER_AIR):
                    return Piece(dataset, key, source, has_levels)
    return None


def find_pieces(name: str, sources: Sequence[Source]) -> list[Piece]:
    """From each dataset, under the first of the variable's names that it has."""
    return [piece for source in sources if (piece := _find_piece(name, *source))]


def between(records: Records, first: np.datetime64, last: np.datetime64) -> Records:
    """Of records in the order of time, those from `first` to `last`."""
    times = records["time"]  # which `searchsorted` would copy first, since it is strided
    return records[bisect_left(times, first) : bisect_right(times, last)]


def as_seconds(time: pd.Timestamp) -> np.datetime64:
    return time.to_datetime64().astype("M8[s]")


class Variable:
    """A variable that holds at an instant. Where pieces overlap, `overlaps` chooses."""

    def __init__(self, name: str, pieces: list[Piece], levels: Sequence[int]) -> None:
        self.name, self.pieces = name, pieces
        self.has_levels = any(len(piece.levels) for piece in pieces)
        dates = {p.clock.values.tobytes() for p in pieces if p.clock is not None}
        is_timeless = not dates or (len(dates) == 1 == len({piece.source for piece in pieces}))
        is_timeless &= not any(piece.time_dims for piece in pieces)
        self.is_static = name in STATIC or (name not in conventions.ALIASES and is_timeless)
        if name in conventions.ALIASES and (flat := [p.what for p in pieces if p.grid is None]):
            raise InputError(f"{flat[0]} lacks a latitude or a longitude")
        self.conversions = [self._conversion(piece) for piece in pieces]
        if self.has_levels and not levels:
            raise InputError(f"{self} has levels, and the task lists none")
        self.levels: Sequence[Level] = levels if self.has_levels else [None]
        # For each level, the places in `pieces` of those that have it.
        self._holders = {
            level: tuple(
                place
                for place, piece in enumerate(pieces)
                if level is None or piece.position_of(level) is not None
            )
            for level in self.levels
        }
        if missing := [level for level, holders in self._holders.items() if not holders]:
            present = sorted({float(level) for piece in pieces for level in piece.levels})
            raise InputError(
                f"{self} lacks the levels {listed(missing, 40)} hPa; it has {listed(present, 40)} "
                f"in {listed(dict.fromkeys(piece.source for piece in pieces), 3)}"
            )
        self._records: dict[Hashable, dict[Level, Records]] = {}
        self.mask: Mask | None = None

    @property
    def units(self) -> str:
        """Of what `read` returns. Empty for a user's own variable whose files give none."""
        return MODEL_UNITS.get(self.name) or next((p.units for p in self.pieces if p.units), "")

    def __str__(self) -> str:
        spelling = self.pieces[0].name
        return self.name if spelling == self.name else f"{self.name} ({spelling})"

    def _conversion(self, piece: Piece) -> Conversion:
        """A file without units is taken to have the model's, which the statistics then check."""
        if not piece.units:
            return Conversion()
        if self.name not in MODEL_UNITS:
            # The model has no units for a variable of the user's own, so the files must agree.
            first = next(other for other in self.pieces if other.units)
            if not are_equal(piece.units, first.units):
                raise InputError(
                    f"{first.what} is in {first.units!r}, and {piece.what} in {piece.units!r}; "
                    "convert the files to the same units"
                )
            return Conversion()
        if (found := conversion(piece.units, MODEL_UNITS[self.name])) is None:
            raise InputError(
                f"the units {piece.units!r} of {piece.what} are unknown, or cannot be converted to "
                f"{MODEL_UNITS[self.name]!r}; convert the variable, or correct its `units`"
            )
        return found

    def _window(self, place: int) -> tuple[xr.Variable, xr.Variable] | None:
        """The start and the end of what each field adds up or averages, if the file says."""
        piece = self.pieces[place]
        if piece.clock is None or timing.cell_method(piece.array) not in ("sum", "mean"):
            return None
        window = timing.bounds(piece.array, piece.dataset, piece.clock)
        return window and (piece.clock - (window[1] - window[0]), piece.clock)

    def _checked(self, records: Records) -> Records:
        """Totals over different lengths of time are different quantities."""
        stated = records[~np.isnat(records["start"])]
        lengths, firsts = np.unique(stated["time"] - stated["start"], return_index=True)
        if len(lengths) > 1:
            whats = dict.fromkeys(self.pieces[place].what for place in stated["piece"][firsts])
            raise InputError(
                f"the fields of {listed(whats, 2)} are over windows of "
                f"{listed((lengths / timing.HOUR).tolist(), 4)} h; give them one length"
            )
        return records

    def _records_of(self, place: int, member: Hashable) -> Records:
        piece = self.pieces[place]
        if self.is_static:
            is_held = any(other.holds(member) for other in self.pieces)
            records = piece.static_records() if piece.holds(member) or not is_held else None
        else:
            records = piece.records(member, self._window(place)) if piece.holds(member) else None
        if records is None:
            return np.zeros(0, RECORD)
        records["piece"] = place
        return records

    def records(self, member: Hashable) -> dict[Level, Records]:
        """For each level, the member's fields in the order of time."""
        if member not in self._records:
            of_piece = cache(partial(self._records_of, member=member))
            joined = {}
            for holders in set(self._holders.values()):
                records = np.concatenate([of_piece(place) for place in holders])
                joined[holders] = self._checked(records[records["time"].argsort(kind="stable")])
            self._records[member] = {level: joined[h] for level, h in self._holders.items()}
        return self._records[member]

    def _distinct_records(self, member: Hashable) -> list[Records]:
        """Levels that come from the same pieces share their records."""
        return list({id(records): records for records in self.records(member).values()}.values())

    def _times_by_level(self, member: Hashable) -> list[pd.DatetimeIndex]:
        return [pd.DatetimeIndex(r["time"]).unique() for r in self._distinct_records(member)]

    def times(self, member: Hashable) -> pd.DatetimeIndex:
        """When it can be read at every level, in order."""
        return pd.DatetimeIndex(reduce(pd.Index.intersection, self._times_by_level(member)))

    def stored_times(self, member: Hashable) -> pd.DatetimeIndex:
        """When some file has a field of it, usable or not."""
        return pd.DatetimeIndex(reduce(pd.Index.union, self._times_by_level(member)))

    def partial_times(self, member: Hashable) -> pd.DatetimeIndex:
        """When it is there at some levels only."""
        whole = reduce(pd.Index.intersection, self._times_by_level(member))
        return self.stored_times(member).difference(whole)

    def times_by_source(self, member: Hashable) -> dict[str, pd.DatetimeIndex]:
        records = np.concatenate(self._distinct_records(member))
        sources = np.array([piece.source for piece in self.pieces], object)[records["piece"]]
        groups = pd.Series(records["time"]).groupby(sources)
        return {str(source): pd.DatetimeIndex(times.unique()) for source, times in groups}

    def repeated_times(self, member: Hashable) -> pd.DatetimeIndex:
        """When a field has a rival of the same lead, with which it has to agree."""
        found = []
        for records in self._distinct_records(member):
            keys = pd.DataFrame({name: records[name] for name in ("time", "start", "lead")})
            # One final and one preliminary field are no rivals. Any other two are.
            is_rival = keys.duplicated(keep=False) & (records["release"] == 0)
            is_rival |= keys.assign(release=records["release"]).duplicated()
            found.append(records["time"][is_rival.to_numpy()])
        return pd.DatetimeIndex(np.unique(np.concatenate(found)))

    def _at(self, member: Hashable, time: pd.Timestamp | None) -> dict[Level, Records]:
        if time is None:
            return self.records(member)
        when = as_seconds(time)
        return {level: between(r, when, when) for level, r in self.records(member).items()}

    def origin(self, member: Hashable, time: pd.Timestamp | None) -> str:
        """The variable and the files that hold it at that time, for a message."""
        places = np.concatenate([records["piece"] for records in self._at(member, time).values()])
        return listed(dict.fromkeys(self.pieces[place].what for place in places), 3)

    def why_lacking(self, member: Hashable, time: pd.Timestamp) -> str | None:
        """Why it is not among `times`, if there is more to say than that no file has it."""
        missing = [level for level, records in self._at(member, time).items() if not len(records)]
        if len(missing) in (0, len(self.levels)):
            return None
        return (
            f"{self.origin(member, time)} lacks the levels {listed(missing, 40)} hPa at {time}; "
            "add them, or leave that file out"
        )

    def _scale(self, record: np.void) -> float:
        scale, _, is_rate = self.conversions[record["piece"]]
        return scale * (record["time"] - record["start"]).astype(np.int64) if is_rate else scale

    def _load(
        self, grid: Grid, member: Hashable, record: np.void, levels: Sequence[Level]
    ) -> Singles:
        """[levels, lat, lon], in the model's units."""
        piece = self.pieces[record["piece"]]
        values = piece.read(grid, member, int(record["slot"]), [level for level in levels if level])
        scale, offset = self._scale(record), self.conversions[record["piece"]].offset
        if (scale, offset) != (1, 0):
            values = values * np.float32(scale) + np.float32(offset)
        return values

    def _choose(self, grid: Grid, member: Hashable, records: Records, level: Level) -> Singles:
        """[lat, lon]: the best of these fields."""

        def read(position: int) -> overlaps.Candidate:
            record = records[position]
            piece, scale = self.pieces[record["piece"]], self._scale(record)
            values = self._load(grid, member, record, [level])[0]
            return overlaps.Candidate(
                values, piece.what, lambda spread: scale * piece.precision(spread / scale)
            )

        if len(records) == 1:
            return read(0).values
        where = "" if self.is_static else f" at {pd.Timestamp(records['time'][0])}"
        return overlaps.choose(records, read, where + (f", {level} hPa" if level else ""))

    def read(
        self,
        grid: Grid,
        member: Hashable,
        time: pd.Timestamp | None,
        levels: Sequence[Level] | None = None,
    ) -> Singles:
        """[levels, lat, lon], in the model's units. `time` is one of `times`, or None if static."""
        return self._read(grid, member, self._at(member, time), levels or self.levels)

    def read_forecast(
        self, grid: Grid, member: Hashable, time: pd.Timestamp, lead: pd.Timedelta
    ) -> Singles:
        """As `read`, but the field of this lead, whatever else is valid at that time."""
        length, found = lead.to_timedelta64(), self._at(member, time)
        found = {level: records[records["lead"] == length] for level, records in found.items()}
        return self._read(grid, member, found, self.levels)

    def _read(
        self, grid: Grid, member: Hashable, found: dict[Level, Records], levels: Sequence[Level]
    ) -> Singles:
        first = found[levels[0]]
        if len(first) == 1 and all(found[level].tobytes() == first.tobytes() for level in levels):
            return self._load(grid, member, first[0], levels)  # the usual case, in one read
        fields = [self._choose(grid, member, found[level], level) for level in levels]
        return np.stack(np.broadcast_arrays(*fields))

    def require_finite(
        self,
        values: Singles,
        member: Hashable,
        time: pd.Timestamp | None,
        levels: Sequence[Level] | None = None,
    ) -> None:
        """Under a mask the values have to be NaN, and everywhere else finite."""
        if self.mask is not None:
            places = [self.levels.index(level) for level in levels or self.levels]
            missing = self.mask.missing[places]
            if moved := int((np.isnan(values) != missing).sum()):
                raise InputError(
                    f"{self} has NaN at other points at {time} than at {self.mask.time} ({moved:,} "
                    f"differ), and only a fixed mask can be used; fill them, or give all times one "
                    f"mask in {self.origin(member, time)}"
                )
            values = np.where(missing, np.float32(0), values)
        if values.min() > -_LARGEST and values.max() < _LARGEST:
            return
        bad = ~(abs(values) < _LARGEST)
        where = "" if time is None else f" at {time}"
        if self.has_levels:
            pairs = zip(levels or self.levels, bad, strict=True)
            where += f", {listed(level for level, hit in pairs if hit.any())} hPa"
        if len({label for piece in self.pieces for label in piece.members}) > 1:
            where += f", in member {member}"
        raise InputError(
            f"{self} has {bad.sum():,} NaN, infinite or fill values{where}; "
            f"fill them, or replace {self.origin(member, time)}"
        )
