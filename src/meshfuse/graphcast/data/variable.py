"""One of the model's variables, found under any of its names and gathered from all files."""

import warnings
from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse.arrays import Singles
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.piece import Piece, level_coordinate
from meshfuse.graphcast.errors import InputError, InputWarning, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import PRECIPITATION, STATIC, UPPER_AIR

Source = tuple[str, xr.Dataset]  # with what to call it in messages

_HOUR = pd.Timedelta(hours=1)
# Past this, a value is a fill value that the file did not declare.
_LARGEST = 1e19


def _has_levels(name: str, array: xr.DataArray) -> bool:
    level = level_coordinate(array)
    if level is None or level.size > 1:
        return level is not None
    # A file of one level gives that level to all its variables, those of the surface too.
    is_ambiguous = name not in conventions.ALIASES or array.name in ("z", "geopotential")
    return name in UPPER_AIR or is_ambiguous


def find_pieces(name: str, sources: Sequence[Source]) -> list[Piece]:
    """Under the first of its names that occurs, so that `tp06` is never mixed with `tp`."""
    for spelling in (name, *conventions.ALIASES.get(name, ())):
        pieces = []
        for source, dataset in sources:
            for key in (
                key for key in dataset.variables if str(key) in (spelling, spelling.upper())
            ):
                has_levels = _has_levels(name, dataset[key])
                if name not in conventions.ALIASES or has_levels == (name in UPPER_AIR):
                    pieces.append(Piece(dataset[key], source, has_levels))
        if pieces:
            return pieces
    return []


class Variable:
    """Where pieces overlap, the first file's is used."""

    def __init__(self, name: str, pieces: list[Piece], levels: Sequence[int]) -> None:
        self.name, self.pieces = name, pieces
        self.has_levels = any(len(piece.levels) for piece in pieces)
        is_timeless = all(piece.clock is None for piece in pieces) or len(pieces) == 1
        is_timeless &= not any(piece.time_dims for piece in pieces)
        self.is_static = name in STATIC or (name not in conventions.ALIASES and is_timeless)
        if name in conventions.ALIASES and (flat := [p.what for p in pieces if p.grid is None]):
            raise InputError(f"{flat[0]} lacks a latitude or a longitude")
        self.conversions = {piece: self._conversion(piece) for piece in pieces}
        # For each level, or for None alone, the pieces that have it.
        self.holders: dict[int | None, list[Piece]] = {None: pieces}
        if self.has_levels and not levels:
            raise InputError(f"{self} has levels, and the task lists none")
        if self.has_levels:
            self.holders = {
                level: [piece for piece in pieces if piece.position_of(level) is not None]
                for level in levels
            }
        if missing := [level for level, holders in self.holders.items() if not holders]:
            present = sorted({float(level) for piece in pieces for level in piece.levels})
            raise InputError(
                f"{self} lacks the levels {listed(missing, 40)} hPa; it has {listed(present, 40)}"
            )
        self.hours_to_add = 1
        if name == PRECIPITATION and pieces[0].name.lower() in conventions.OPEN_TOTALS:
            self._settle_period()

    def __str__(self) -> str:
        spelling = self.pieces[0].name
        return self.name if spelling == self.name else f"{self.name} ({spelling})"

    def _conversion(self, piece: Piece) -> conventions.Conversion:
        units = piece.array.attrs.get("units")
        found = conventions.conversion(self.name, piece.name, units)
        if found is None:
            message = f"the units {units!r} of {self} are not known, and are taken as the model's"
            warnings.warn(message, InputWarning, stacklevel=2)
        return found or conventions.Conversion()

    def _settle_period(self) -> None:
        times = self.times(next(iter(self.pieces[0].members), None))
        hours = conventions.PRECIPITATION_HOURS
        if len(times) >= hours and (times[1:] - times[:-1]).min() == _HOUR:
            self.hours_to_add = hours
        else:
            warnings.warn(
                f"{self.pieces[0].what} is taken as the total of {hours} hours. ERA5's is of one "
                "hour, and has to be given for every hour so that it can be added up",
                InputWarning,
                stacklevel=2,
            )

    def times(self, member: Hashable) -> pd.DatetimeIndex:
        """When it is there at every level, in order."""
        groups = {tuple(holders) for holders in self.holders.values()}
        each = ([p.slots(member).index for p in group if p.holds(member)] for group in groups)
        by_level = (reduce(pd.Index.union, times or [pd.DatetimeIndex([])]) for times in each)
        stored = reduce(pd.Index.intersection, by_level)
        later = (stored + hours * _HOUR for hours in range(1, self.hours_to_add))
        return pd.DatetimeIndex(reduce(pd.Index.intersection, later, stored)).sort_values()

    def _read_stored(self, grid: Grid, member: Hashable, time: pd.Timestamp | None) -> Singles:
        chosen: dict[Piece, list[int | None]] = {}
        for level, holders in self.holders.items():
            has_it = (
                p for p in holders if time is None or (p.holds(member) and time in p.slots(member))
            )
            piece = next(has_it, None)
            if piece is None:
                raise InputError(f"the data has no {self} at {time}")
            chosen.setdefault(piece, []).append(level)
        fields: dict[int | None, Singles] = {}
        for piece, levels in chosen.items():
            slot = piece.any_slot() if time is None else piece.slots(member)[time]
            values = piece.read(grid, member, slot, [level for level in levels if level])
            scale, offset = self.conversions[piece]
            if (scale, offset) != (1, 0):
                values = values * np.float32(scale) + np.float32(offset)
            if len(chosen) == 1:
                return values
            fields |= dict(zip(levels, values, strict=True))
        return np.stack(np.broadcast_arrays(*(fields[level] for level in self.holders)))

    def read(self, grid: Grid, member: Hashable, time: pd.Timestamp | None) -> Singles:
        """[levels, lat, lon], in the model's units."""
        if self.hours_to_add == 1 or time is None:
            return self._read_stored(grid, member, time)
        ages = reversed(range(self.hours_to_add))
        hourly = np.stack([self._read_stored(grid, member, time - age * _HOUR) for age in ages])
        changes, noise = np.diff(hourly, axis=0).reshape(len(hourly) - 1, -1), 1e-4 * hourly.max()
        rises = (changes.min(1) >= -noise) & (changes.max(1) > noise)
        if rises.sum() >= len(rises) - 1:  # all but the hour in which a new forecast may begin
            raise InputError(
                f"{self} grows everywhere in the hours before {time}, so it is a running total; "
                f"give the differences over {self.hours_to_add} hours as {self.name}"
            )
        return hourly.sum(0)

    def require_finite(self, values: Singles, member: Hashable, time: pd.Timestamp | None) -> None:
        if values.min() > -_LARGEST and values.max() < _LARGEST:
            return
        bad = ~(abs(values) < _LARGEST)
        where = "" if time is None else f" at {time}"
        if self.has_levels:
            levels = (level for level, hit in zip(self.holders, bad, strict=True) if hit.any())
            where += f", {listed(levels)} hPa"
        if len({label for piece in self.pieces for label in piece.members}) > 1:
            where += f", in member {member}"
        raise InputError(f"{self} has {bad.sum():,} NaN, infinite or fill values{where}")
