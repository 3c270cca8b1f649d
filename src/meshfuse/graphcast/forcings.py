"""What is known of any time without data: the clock, and the sun's radiation."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshfuse.arrays import Doubles
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import CLOCK, SOLAR, Frame

Times = NDArray[np.datetime64]  # [batch], UTC

_DAY = 86400
_DAYS_A_YEAR = 365.24219
_SAMPLES, _SAMPLE_SECONDS = 361, 10  # over the hour that ends at the frame's time
_FIXED_POINT = 2.0**32
_J2000 = np.datetime64("2000-01-01T12:00:00")
# ERA5's total solar irradiance less 1365 W/m², for the middle of each year from 1951. The last
# cycle repeats until 2034.
_IRRADIANCE = (
    *(0.7765, 0.7676, 0.6284, 0.6564, 0.7773, 1.3109, 1.6681, 1.6328, 1.3828, 1.2767),
    *(0.9199, 0.7484, 0.6963, 0.6976, 0.7341, 0.9178, 1.1143, 1.1644, 1.2476, 1.2426),
    *(0.9580, 1.0525, 0.7991, 0.7271, 0.5345, 0.6453, 0.8331, 1.2747, 1.6348, 1.6482),
    *(1.6951, 1.2859, 1.1992, 0.8103, 0.6416, 0.6379, 0.7899, 1.0826, 1.6479, 1.5533),
    *(1.4457, 1.3021, 1.0286, 0.7971, 0.6996),
)
_CYCLE = (
    *(0.6121, 0.7399, 1.1021, 1.3851, 1.6836, 1.6022, 1.6807),
    *(1.2300, 1.0480, 0.8545, 0.8107, 0.7240, 0.6918),
)


def _irradiance(times: Times) -> Doubles:
    year = times.astype("datetime64[Y]")
    start, end = year.astype(times.dtype), (year + np.timedelta64(1, "Y")).astype(times.dtype)
    when = 1970 + year.astype(np.int64) + (times - start) / (end - start)
    series = 1365 + np.array(_IRRADIANCE + 3 * _CYCLE)
    return 0.9965 * np.interp(when, 1951.5 + np.arange(len(series)), series)


def sunbeams(times: Times) -> Doubles:
    """[3, batch, samples]: vectors to the sun in the earth's frame, each as long as its J/m².

    The lengths include the weights of the trapezoid rule.
    """
    seconds = _SAMPLE_SECONDS * np.arange(1 - _SAMPLES, 1)
    days = ((times - _J2000)[:, None] / np.timedelta64(1, "s") + seconds) / _DAY
    years = days / 365.25
    orbit, anomaly = 1.7535 + 6.283076 * years, 6.240041 + 6.283020 * years
    mean_longitude = 4.8951 + 6.283076 * years
    longitude = 4.8952 + 6.283320 * years - 0.0075 * np.sin(orbit) - 0.0326 * np.cos(orbit)
    longitude += 0.0002 * np.cos(2 * orbit) - 0.0003 * np.sin(2 * orbit)
    declination = np.arcsin(np.sin(0.409093) * np.sin(longitude))
    equation_of_time = (
        591.8 * np.sin(2 * mean_longitude)
        - 12.7 * np.sin(4 * mean_longitude)
        + (39.5 * np.cos(2 * mean_longitude) - 459.4) * np.sin(anomaly)
        - 4.8 * np.sin(2 * anomaly)
    )
    hour_angle = 2 * np.pi * (days % 1 + equation_of_time / _DAY)
    distance = 1.0001 - 0.0163 * np.sin(orbit) + 0.0037 * np.cos(orbit)
    energy = _SAMPLE_SECONDS * _irradiance(times)[:, None] / distance**2
    energy[:, [0, -1]] /= 2
    x, y = np.cos(declination) * np.cos(hour_angle), -np.cos(declination) * np.sin(hour_angle)
    return energy * np.stack([x, y, np.sin(declination)])


def _radiation(beams: Tensor, lat: Tensor, lon: Tensor) -> Tensor:
    """[batch, lat, lon]: the sum of max(0, beam · up), without a term for each sample and point.

    Along a meridian a beam lights everything on one side of some latitude. With the beams sorted by
    that latitude, the sum of those that light a point is a running sum.
    """
    x, y, z = beams[:, :, None, :]
    outward = x * lon.cos()[:, None] + y * lon.sin()[:, None]  # [batch, lon, samples]
    side = torch.ones_like(z).copysign(z)  # 1 for a beam that lights the north
    edge, order = torch.atan2(-outward * side, z.abs()).sort(stable=True)
    crossed = torch.searchsorted(edge, lat.expand(*edge.shape[:2], -1).contiguous())

    def lit(component: Tensor) -> Tensor:
        # In fixed point, which any device sums to the same bits, and to zero at night.
        whole = (component * _FIXED_POINT).round().long()
        at_south_pole = (whole * (side < 0)).sum(-1, keepdim=True).expand(*edge.shape[:2], 1)
        changes = (whole * side.long()).expand_as(edge).gather(-1, order)
        return torch.cat([at_south_pole, changes], -1).cumsum(-1).gather(-1, crossed)

    total = (lit(outward) * lat.cos() + lit(z) * lat.sin()) / _FIXED_POINT
    return total.clamp(min=0).mT


def compute_forcings(
    names: Collection[str], times: Times, grid: Grid, device: torch.device
) -> Frame:
    """Those of `names` that are the clock or the sun, in float32."""

    def tensor(values: Doubles) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    times = times.astype("datetime64[s]")
    seconds = times.astype(np.int64)[:, None]
    lat, lon = grid.lat.astype(np.float64), grid.lon.astype(np.float64)
    progress = {"year": seconds / _DAY / _DAYS_A_YEAR, "day": seconds % _DAY / _DAY + lon / 360}
    frame = {}
    for name in set(names).intersection(CLOCK):
        period, _, function = name.split("_")
        wave = getattr(np, function)(2 * np.pi * (progress[period] % 1)).astype(np.float32)
        frame[name] = tensor(wave).view(len(times), 1, 1, -1)
    if SOLAR in names:
        radiation = _radiation(*map(tensor, (sunbeams(times), np.deg2rad(lat), np.deg2rad(lon))))
        frame[SOLAR] = radiation.float().contiguous().view(len(times), 1, *grid.shape)
    return frame
