"""From a file's own coordinates to the model's grid: reordering, or bilinear interpolation."""

from typing import NamedTuple

import numpy as np

from meshfuse.arrays import Doubles, Integers, Singles
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.geometry.grid import TOLERANCE, Grid


def _rising(values: Doubles, periodic: bool) -> tuple[Doubles, Integers]:
    """The distinct coordinates in order, and where each is. Longitude 360 repeats 0."""
    if periodic:
        values = (values + TOLERANCE) % 360 - TOLERANCE
    order = np.argsort(values, kind="stable")
    distinct = order[np.diff(values[order], prepend=-np.inf) > TOLERANCE]
    return values[distinct], distinct


def native_grid(lat: Doubles, lon: Doubles, what: str) -> Grid:
    """The same points from south to north and east from 0. They have to cover the globe."""
    if not (abs(lat) <= 90 + TOLERANCE).all() or not np.isfinite(lon).all():
        raise InputError(f"the coordinates of {what} are not latitudes and longitudes in degrees")
    rows, columns = _rising(lat, periodic=False)[0], _rising(lon, periodic=True)[0]
    is_global = min(len(rows), len(columns)) > 1 and (
        np.diff(rows, prepend=-90, append=90).max() <= 1.5 * np.median(np.diff(rows))
        and np.diff(columns, append=columns[0] + 360).max() <= 1.5 * 360 / len(columns)
    )
    if not is_global:
        raise InputError(
            f"{what} does not cover the globe: it has {len(rows)} latitudes from {lat.min():g} to "
            f"{lat.max():g} and {len(columns)} longitudes from {lon.min():g} to {lon.max():g}"
        )
    grid = Grid(rows.clip(-90, 90).astype(np.float32), columns.astype(np.float32))
    regular = Grid.regular(180 / (len(rows) - 1)) if len(columns) == 2 * len(rows) - 2 else grid
    return regular if grid.matches(regular) else grid  # without the file's rounding


class Resampling(NamedTuple):
    """Along one axis: each target lies `fraction` of the way from source `below` to `above`."""

    below: Integers
    above: Integers
    fraction: Singles

    @staticmethod
    def between(source: Doubles, target: Singles, *, periodic: bool) -> "Resampling":
        known, order = _rising(source, periodic)
        if periodic:
            known = np.concatenate([known[-1:] - 360, known, known[:1] + 360])
            order = np.concatenate([order[-1:], order, order[:1]])
        # Beyond the last latitude, that latitude's value holds.
        position = np.interp(target, known, np.arange(len(known)))
        nearest = np.rint(position).astype(np.int64)
        position = np.where(abs(known[nearest] - target) <= TOLERANCE, nearest, position)
        below, above = (order[bound(position).astype(np.int64)] for bound in (np.floor, np.ceil))
        return Resampling(below, above, (position % 1).astype(np.float32))

    def apply(self, values: Singles, axis: int) -> Singles:
        """`axis` is -2 or -1."""
        if not self.fraction.any():
            is_same = np.array_equal(self.below, np.arange(values.shape[axis]))
            return values if is_same else values.take(self.below, axis)
        low, high = values.take(self.below, axis), values.take(self.above, axis)
        return low + (high - low) * (self.fraction if axis == -1 else self.fraction[:, None])
