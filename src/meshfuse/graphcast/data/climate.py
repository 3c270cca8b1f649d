"""Noticing a field that cannot be what its name says, mostly because its units are not stated."""

from collections.abc import Sequence

import numpy as np

from meshfuse.arrays import Singles
from meshfuse.graphcast.data.units import MODEL_UNITS
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.variables import STATIC

# All are in standard deviations. The weather moves a global mean by a small part of one.
_FAR = 5
_WIDE = 10
_FLAT = 1 / 50
_FLAT_IF_STATIC = 1 / 8  # which catches a height that is given as a geopotential
_SIDE = 128  # about so many rows and columns of a finer grid are looked at


class Climate:
    def __init__(self, statistics: Statistics, levels: Sequence[int]) -> None:
        self._statistics, self._levels = statistics, levels
        self._moments: dict[str, list[Singles]] = {}

    def why_far(self, name: str, values: Singles, has_levels: bool) -> str | None:
        """`values` is [levels, lat, lon]."""
        if 1 in values.shape[1:]:
            return None  # the mean of a number, such as an index of the sun, may well be extreme
        if name not in self._moments:
            levels = self._levels if has_levels else None
            select = self._statistics.select
            self._moments[name] = [select(kind, name, levels) for kind in ("mean", "stddev")]
        mean, stddev = self._moments[name]
        rows, columns = (max(size // _SIDE, 1) for size in values.shape[1:])
        some = values[:, ::rows, ::columns].astype(np.float64)
        if (masked := np.isnan(some)).all():
            return None
        known = np.ma.array(some, mask=masked).reshape(len(some), -1)
        distance = (abs(known.mean(1) - mean) / stddev).max()
        spread = (known.std(1) / stddev).max()
        if distance > _FAR:
            return f"lies {distance:,.0f} standard deviations from the statistics' mean"
        # A constant field is no mistake of units, and a user's own variable may be nearly flat.
        is_flat = name in MODEL_UNITS and np.ptp(some, (1, 2)).any()
        if spread > _WIDE or (is_flat and spread < (_FLAT_IF_STATIC if name in STATIC else _FLAT)):
            return f"has {spread:.3g} times the spread that the statistics give"
        return None
