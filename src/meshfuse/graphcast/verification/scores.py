"""The scores of WeatherBench 2 (Rasp et al., 2024), added up one forecast at a time.

With ⟨·⟩ for the mean over the globe by area, f for a forecast, t for the truth and c for the
climatology, and with "mean" over the starts:

    RMSE = √ mean ⟨(f - t)²⟩
    bias = mean ⟨f - t⟩
    ACC  = mean of ⟨(f - c)(t - c)⟩ / √(⟨(f - c)²⟩ ⟨(t - c)²⟩)
"""

import numpy as np

from meshfuse.arrays import Doubles, Integers, Singles
from meshfuse.graphcast.geometry.grid import Grid


def cell_areas(grid: Grid) -> Doubles:
    """[lat]. A cell reaches halfway to its neighbours, and the outermost ones to the poles."""
    lat = np.deg2rad(grid.lat, dtype=np.float64)
    return np.diff(np.sin([-np.pi / 2, *(lat[:-1] + lat[1:]) / 2, np.pi / 2]))


def _terms(forecast: Singles, truth: Singles, normal: Singles | None, areas: Doubles) -> Doubles:
    """Of one level: the mean squared error, the mean error, and the anomaly correlation."""
    error = np.subtract(forecast, truth, dtype=np.float64)
    is_scored = ~np.isnan(error)

    def total(values: Doubles) -> Doubles:
        return values.sum(1, where=True if is_scored.all() else is_scored) @ areas

    area, correlation = is_scored.sum(1) @ areas, np.array(np.nan)
    # A level that is masked everywhere has no scores, and a field without anomaly no correlation.
    with np.errstate(invalid="ignore"):
        if normal is not None:
            ours, theirs = (np.subtract(f, normal, dtype=np.float64) for f in (forecast, truth))
            correlation = total(ours * theirs) / np.sqrt(total(ours**2) * total(theirs**2))
        return np.array([total(error**2) / area, total(error) / area, correlation])


class Totals:
    """Of one variable, for each level and lead. Their size does not depend on the starts."""

    def __init__(self, grid: Grid, levels: int, leads: int) -> None:
        self._areas, self._sums = cell_areas(grid), np.zeros((3, levels, leads))
        self.counts = np.zeros(leads, np.int64)

    def add(self, lead: int, forecast: Singles, truth: Singles, normal: Singles | None) -> None:
        """The fields are [levels, lat, lon], with NaN where they are masked."""
        for level in range(len(forecast)):
            climate = None if normal is None else normal[level]
            self._sums[:, level, lead] += _terms(
                forecast[level], truth[level], climate, self._areas
            )
        self.counts[lead] += 1

    def scores(self, counts: Integers) -> dict[str, Doubles]:
        """Each is [levels, leads], and NaN unless it is of `counts` forecasts at that lead."""
        is_whole = (self.counts == counts) & (counts > 0)
        squares, errors, correlations = self._sums / np.where(is_whole, counts, np.nan)
        return {"rmse": np.sqrt(squares), "bias": errors, "acc": correlations}
