"""Latitude-longitude grids, and points on the sphere."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshfuse.arrays import Doubles, Singles
from meshfuse.graphcast.errors import InputError

MAX_POINTS = 30_000_000  # a little finer than 0.05°
TOLERANCE = 1e-3  # degrees; files round their coordinates


class Points(NamedTuple):
    """Angles in radians, [points]: from the north pole, and east."""

    polar: Singles
    azimuth: Singles

    @staticmethod
    def at(lat: Singles, lon: Singles) -> "Points":
        return Points(np.deg2rad(90 - lat), np.deg2rad(lon))

    @staticmethod
    def towards(vectors: Singles) -> "Points":
        x, y, z = vectors.T
        return Points.at(90 - np.rad2deg(np.arccos(z)), np.rad2deg(np.arctan2(y, x)) % 360)

    def positions(self) -> Singles:
        across = np.sin(self.polar)
        x, y = across * np.cos(self.azimuth), across * np.sin(self.azimuth)
        return np.stack([x, y, np.cos(self.polar)], axis=-1)


def _require_size(rows: int, columns: int) -> None:
    if not 0 < rows * columns <= MAX_POINTS:
        raise InputError(f"a grid has 1 to {MAX_POINTS:,} points, got {rows:,} x {columns:,}")


@dataclass(frozen=True, eq=False)
class Grid:
    """Latitudes and longitudes in degrees. Node numbers run along the longitudes first."""

    lat: Singles
    lon: Singles

    def __post_init__(self) -> None:
        for name, limit in (("lat", 90), ("lon", 720)):
            values = np.array(getattr(self, name), np.float32)
            if values.ndim != 1 or not (abs(values) <= limit).all():
                raise InputError(f"{name} must be a vector of degrees within ±{limit}")
            object.__setattr__(self, name, values)
        _require_size(*self.shape)

    @staticmethod
    def regular(resolution: float) -> "Grid":
        """From pole to pole and from longitude 0, `resolution` degrees apart."""
        steps = round(180 / resolution) if 1e-6 < resolution < math.inf else 0
        if not steps or abs(180 / steps - resolution) > 1e-4 * resolution:
            raise InputError(f"the resolution must divide 180°, got {resolution:g}")
        _require_size(steps + 1, 2 * steps)
        lat, lon = np.linspace(-90, 90, steps + 1), np.linspace(0, 360, 2 * steps, endpoint=False)
        return Grid(lat.astype(np.float32), lon.astype(np.float32))

    def __str__(self) -> str:
        return f"{len(self.lat)} x {len(self.lon)} ({self.resolution:g}°)"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lat), len(self.lon)

    @property
    def resolution(self) -> float:
        return 360 / len(self.lon)

    def matches(self, other: "Grid") -> bool:
        pairs = (self.lat, other.lat), (self.lon, other.lon)
        return self.shape == other.shape and all(abs(a - b).max() <= TOLERANCE for a, b in pairs)

    def points(self) -> Points:
        return Points.at(np.repeat(self.lat, len(self.lon)), np.tile(self.lon, len(self.lat)))

    def area_weights(self) -> Doubles:
        """[lat]: the area that a point stands for, with a mean of one."""
        lat = np.sort(self.lat).astype(np.float64)
        spacing = (lat[-1] - lat[0]) / max(len(lat) - 1, 1)
        has_poles = np.allclose(lat[[0, -1]], [-90, 90], rtol=0, atol=TOLERANCE)
        end = 90 if has_poles else 90 - spacing / 2
        if not np.allclose(lat, np.linspace(-end, end, len(lat)), rtol=0, atol=TOLERANCE):
            raise InputError(
                "the loss needs evenly spaced latitudes that end at the poles or half a step from "
                f"them, got {len(lat)} from {lat[0]:g} to {lat[-1]:g}; regrid to a resolution"
            )
        weights = np.cos(np.deg2rad(self.lat, dtype=np.float64)) * np.sin(np.deg2rad(spacing / 2))
        weights[abs(self.lat) >= 90 - TOLERANCE] = np.sin(np.deg2rad(spacing / 4)) ** 2
        return weights / weights.mean()
