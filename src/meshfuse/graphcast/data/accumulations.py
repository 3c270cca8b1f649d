"""The two variables that are totals over a window of time: precipitation, and the sun's energy."""

import re
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr

from meshfuse.arrays import Singles
from meshfuse.graphcast.data import conventions, timing
from meshfuse.graphcast.data.piece import Piece, Records
from meshfuse.graphcast.data.timing import HOUR
from meshfuse.graphcast.data.units import MODEL_UNITS, conversion
from meshfuse.graphcast.data.variable import Level, Variable, as_seconds, between
from meshfuse.graphcast.data.windows import Tiling, Window
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.forcings import compute_forcings
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import PRECIPITATION, SOLAR

# What a user says of precipitation whose file is silent: hours, or since the forecast's start.
StatedWindow = int | Literal["start"]

RAIN_WINDOW = 6 * HOUR
_OPTION = "--precipitation-window (`precipitation_window` in [data] and in `Data`)"
_PACKING_NOISE = 0.02  # of the largest total, by which a running total may seem to fall
_SUN_TOLERANCE = 0.05  # relative; a shift of half an hour makes more than twice this


def parse_window(value: object) -> StatedWindow:
    if value == "start":
        return "start"
    if (hours := re.fullmatch(r"(\d{1,3}) ?h?", str(value))) and int(hours[1]):
        return int(hours[1])
    raise InputError(
        f'the precipitation\'s window must be a number of hours or "start", got {value!r}'
    )


class _Accumulation(Variable):
    def _window(self, place: int) -> tuple[xr.Variable, xr.Variable] | None:
        piece = self.pieces[place]
        if piece.clock is None:
            return None
        method, clock = timing.cell_method(piece.array), piece.clock
        is_rate = self.conversions[place].is_rate
        # The mean of amounts, such as a day's mean of hourly rain, is no total over its bounds.
        is_total = method in (None, "sum") or (method == "mean" and is_rate)
        bounds = timing.bounds(piece.array, piece.dataset, clock) if is_total else None
        if piece.name.lower() in conventions.SIX_HOUR_TOTALS and (method is None or bounds is None):
            return clock - RAIN_WINDOW, clock
        if bounds or not is_total:
            return bounds
        length = timing.stated_length(piece.array, timing.leads(piece.array, clock))
        return None if length is None else (clock - length, clock)


class Precipitation(_Accumulation):
    """The total of the six hours before each time, from whatever windows the files have."""

    def __init__(self, pieces: list[Piece], window: StatedWindow | None) -> None:
        super().__init__(PRECIPITATION, pieces, ())
        self._stated = window
        self._guessed: set[int] = set()  # the pieces that are taken as hourly by their spacing
        self._tilings: dict[Hashable, Tiling] = {}

    def _window(self, place: int) -> tuple[xr.Variable, xr.Variable] | None:
        """CDO bounds a sum of six hourly totals by the first and the last one's time, 5 h apart."""
        piece, window = self.pieces[place], super()._window(place)
        is_of_six = self._stated == 6 or piece.name.lower() in conventions.SIX_HOUR_TOTALS
        if window is None or piece.clock is None or not is_of_six:
            return window
        start, end = window
        has_leads = timing.leads(piece.array, piece.clock).values.any()
        is_short = not has_leads and ((end - start).values == RAIN_WINDOW - HOUR).all()
        return (end - RAIN_WINDOW, end) if is_short else window

    def _checked(self, records: Records) -> Records:
        """Give a window to the fields whose files state none, where that is possible."""
        # Some GRIB gives a total only the step at which it ends, which leaves its start open.
        records["start"][(records["start"] == records["time"]) & (records["lead"] > 0 * HOUR)] = (
            timing.NO_TIME
        )
        is_open, times, lengths = np.isnat(records["start"]), records["time"], records["lead"]
        for place in np.unique(records["piece"][~is_open & (times - records["start"] != 6 * HOUR)]):
            if self.pieces[place].name.lower() in conventions.SIX_HOUR_TOTALS:
                raise InputError(
                    f"{self.pieces[place].what} is named as a total of 6 h, and its time's bounds "
                    "say otherwise; correct the bounds, or rename it to tp"
                )
        if self._stated == "start":
            is_open &= lengths > 0 * HOUR
        elif self._stated is not None:
            lengths = np.full_like(lengths, self._stated * HOUR)
        elif len(open_times := np.unique(times[is_open])) >= 6 and min(np.diff(open_times)) == HOUR:
            lengths = np.full_like(lengths, HOUR)
            self._guessed |= set(np.unique(records["piece"][is_open]).tolist())
        else:
            return records
        records["start"][is_open] = (times - lengths)[is_open]
        return records

    def _tiling(self, member: Hashable) -> Tiling:
        if member not in self._tilings:
            records = self.records(member)[None]
            stated = records[~np.isnat(records["start"])]
            self._tilings[member] = Tiling(stated, int(RAIN_WINDOW.astype(np.int64)))
        return self._tilings[member]

    def times(self, member: Hashable) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self._tiling(member).ends.astype("M8[s]"))

    def repeated_times(self, member: Hashable) -> pd.DatetimeIndex:
        """The ends of the six hours that hold a repeated field."""
        repeated, times = super().repeated_times(member), self.times(member)
        counts = repeated.searchsorted(times, "right")
        return times[counts > repeated.searchsorted(times - RAIN_WINDOW, "right")]

    def why_lacking(self, member: Hashable, time: pd.Timestamp) -> str | None:
        records = self._at(member, time)[None]
        if not len(records):
            return None
        if len(unstated := records[np.isnat(records["start"])]):
            what = self.pieces[unstated["piece"][0]].what
            if self._stated == "start":
                return f"{what} has no lead at {time}, so it is no total since a forecast's start"
            return (
                f"{what} does not say how many hours it adds up, and the model needs 6. ERA5's tp "
                "is of one hour: give it for every hour, and it is added up. For other data, state "
                f'the hours, or "start" for totals since the forecast began, with {_OPTION}'
            )
        hours = np.unique((records["time"] - records["start"]) / HOUR).tolist()
        return (
            f"{self.origin(member, time)} has totals of {listed(hours)} h that end at {time}, and "
            "no sum or difference of the files' windows gives the 6 h before it; add the files "
            "with the missing steps"
            + (f". If these are CDO's sums of six hours, state 6 with {_OPTION}" * (hours == [5]))
        )

    def _fields_of(self, member: Hashable, window: Window, same_lead: bool) -> Records:
        end = np.datetime64(window.end, "s")
        records = between(self.records(member)[None], end, end)
        records = records[records["start"] == np.datetime64(window.start, "s")]
        return records[records["lead"].astype(np.int64) == window.lead] if same_lead else records

    def read(
        self,
        grid: Grid,
        member: Hashable,
        time: pd.Timestamp | None,
        levels: Sequence[Level] | None = None,
    ) -> Singles:
        assert time is not None
        terms = self._tiling(member).terms(int(as_seconds(time).astype(np.int64)))
        is_difference = min(terms.values()) < 0  # whose terms must be of one forecast
        records = [self._fields_of(member, window, is_difference) for window in terms]
        fields = np.stack([self._choose(grid, member, each, None) for each in records])
        if len(fields) == 1:
            return fields
        signs = np.array(list(terms.values()), np.float32)
        total = (fields * signs[:, None, None]).sum(0, keepdims=True)
        if is_difference and total.min() < -_PACKING_NOISE * fields.max():
            raise InputError(
                f"{self.origin(member, time)} falls in the hours before {time}, so it is no total "
                f"since the forecast's start; correct its windows, or {_OPTION}"
            )
        if all(self._guessed.issuperset(each["piece"].tolist()) for each in records):
            self._refuse_running_total(fields, member, time)
        return total

    def _refuse_running_total(self, hourly: Singles, member: Hashable, time: pd.Timestamp) -> None:
        changes, noise = np.diff(hourly, axis=0).reshape(len(hourly) - 1, -1), 1e-4 * hourly.max()
        # Packing lets a running total fall a little. Real hours' rain falls as much as it rises.
        falls, gains = (np.maximum(sign * changes, 0).sum(1) for sign in (-1, 1))
        never_falls = (changes.min(1) >= -_PACKING_NOISE * hourly.max()) & (falls <= gains / 10)
        rises = never_falls & (changes.max(1) > noise)
        if rises.sum() >= len(rises) - 1:  # all but the hour in which a new forecast may begin
            raise InputError(
                f"{self.origin(member, time)} grows everywhere in the hours before {time}, so it "
                f'looks like a running total; say "start" if it is and 1 if not, with {_OPTION}'
            )


class Sun(_Accumulation):
    """The energy of the hour before each time. The model computes it wherever no file has that.

    A field whose window the file does not say is used only if it matches the computed hour.
    """

    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__(SOLAR, pieces, ())

    @staticmethod
    def can_use(piece: Piece) -> bool:
        return not piece.units or conversion(piece.units, MODEL_UNITS[SOLAR]) is not None

    def _checked(self, records: Records) -> Records:
        return records[np.isnat(records["start"]) | (records["time"] - records["start"] == HOUR)]

    def read(
        self,
        grid: Grid,
        member: Hashable,
        time: pd.Timestamp | None,
        levels: Sequence[Level] | None = None,
    ) -> Singles:
        """All NaN where the model has to compute it."""
        records = self._at(member, time)[None]
        if len(stated := records[~np.isnat(records["start"])]):
            return self._choose(grid, member, stated, None)[None]
        records = records.copy()
        records["start"] = records["time"] - HOUR
        rows, columns = (slice(None, None, max(size // 18, 1)) for size in grid.shape)
        coarse, cpu = Grid(grid.lat[rows], grid.lon[columns]), torch.device("cpu")
        hour = compute_forcings([SOLAR], records["time"][:1], coarse, cpu)[SOLAR][0].numpy()
        for record in records:
            values = self._load(grid, member, record, [None])
            error = np.linalg.norm((values[:, rows, columns] - hour).astype(np.float64))
            if error <= _SUN_TOLERANCE * np.linalg.norm(hour):
                return values
        return np.full((1, 1, 1), np.nan, np.float32)
