"""The normal weather at each time of the year, from which anomalies are measured."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse.arrays import Singles
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.inputs import Inputs
from meshfuse.graphcast.data.piece import Piece
from meshfuse.graphcast.data.variable import Variable, find_pieces
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import PRECIPITATION

# The axes of time, and what pandas calls those parts of a date.
_CALENDAR = {"dayofyear": "day_of_year", "month": "month", "hour": "hour"}


def _calendar_axes(dataset: xr.Dataset) -> list[str]:
    return [axis for axis in _CALENDAR if axis in dataset.dims]


class Climatology:
    """Of one variable. `find` makes it."""

    def __init__(self, name: str, source: str, dataset: xr.Dataset, levels: Sequence[int]) -> None:
        self._name, self._source, self._dataset, self._levels = name, source, dataset, levels
        self._axes = _calendar_axes(dataset)
        if unlabelled := [axis for axis in self._axes if axis not in dataset.coords]:
            raise InputError(f"the axis {unlabelled[0]} of {source} has no values; number it")
        self.piece = piece = self._piece(dict.fromkeys(self._axes, 0))
        if piece.members[1:] or any(piece.array.sizes[dim] > 1 for dim in piece.slot_dims):
            raise InputError(
                f"{piece.what} is a series, and no climatology; average it onto the axes "
                "dayofyear and hour, as with `groupby(['time.dayofyear', 'time.hour']).mean()`"
            )
        self.variable = Variable(name, [piece], levels)  # which checks the levels and the units

    @staticmethod
    def find(name: str, inputs: Inputs, levels: Sequence[int]) -> "Climatology | None":
        found = []
        for source, dataset in inputs.sources:
            if name not in dataset and f"{name}_mean" in dataset:  # as WeatherBench 2 allows
                dataset = dataset.rename({f"{name}_mean": name})
            one_time = dataset.isel(dict.fromkeys(_calendar_axes(dataset), 0), drop=True)
            for piece in find_pieces(name, [(source, one_time)]):
                if name != PRECIPITATION or piece.name.lower() in conventions.SIX_HOUR_TOTALS:
                    found.append(Climatology(name, source, dataset[[piece.name]], levels))
        if len(found) > 1:
            whats = listed((each.piece.what for each in found), 2)
            raise InputError(f"the climatology has {whats}; give only the one that is meant")
        return found[0] if found else None

    def _piece(self, places: dict[str, int]) -> Piece:
        return find_pieces(self._name, [(self._source, self._dataset.isel(places, drop=True))])[0]

    def require_times(self, times: pd.DatetimeIndex) -> None:
        for axis in self._axes:
            present = self._dataset.indexes[axis]
            if not present.is_unique:
                raise InputError(
                    f"the axis {axis} of {self._source} repeats a value; keep each once"
                )
            if len(missing := getattr(times, _CALENDAR[axis]).difference(present)):
                raise InputError(
                    f"{self.piece.what} lacks {axis} {listed(missing)}, at which the forecast is "
                    "valid; give a climatology that covers it"
                )

    def read(self, grid: Grid, time: pd.Timestamp) -> Singles:
        """[levels, lat, lon], in the model's units."""
        indexes = self._dataset.indexes
        piece = self._piece(
            {axis: indexes[axis].get_loc(getattr(time, _CALENDAR[axis])) for axis in self._axes}
        )
        scale, offset, _ = self.variable.conversions[0]
        return piece.read(grid, None, 0, self._levels) * np.float32(scale) + np.float32(offset)
