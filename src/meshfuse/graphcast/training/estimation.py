"""Statistics from the training data, where none are given."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from meshfuse.graphcast.data.units import MODEL_UNITS
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.forcings import compute_forcings
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.training.samples import Samples
from meshfuse.graphcast.variables import CLOCK, Frame

MAX_SAMPLES = 200
# The means of two fields of one variable lie closer than this many of their standard deviations.
_APART = 10


def _variance_and_mean(field: Tensor) -> tuple[Tensor, Tensor]:
    """For each level, over the points that are not masked; zero for a level without any."""
    values, axes = field.double(), (0, 2, 3)
    if not values.isnan().any():
        return torch.var_mean(values, axes, correction=0)
    mean = values.nanmean(axes, keepdim=True)
    return (values - mean).square().nanmean(axes).nan_to_num(), mean.flatten().nan_to_num()


@dataclass
class _Moments:
    """For each level. Fields are merged by their means, so a large mean costs no precision."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the deviations, summed over fields

    def add(self, field: Tensor) -> None:
        variance, mean = _variance_and_mean(field)
        self.count += 1
        shift = mean.numpy() - self.mean
        self.mean = self.mean + shift / self.count
        self.squares = self.squares + variance.numpy() + shift**2 * (1 - 1 / self.count)

    @property
    def spread(self) -> Any:
        """One where the values do not vary, which leaves them as they are."""
        spread = np.sqrt(self.squares / self.count)
        return np.where(spread > 1e-7 * abs(self.mean), spread, 1.0)


def _are_apart(first: Tensor, second: Tensor) -> bool:
    (spread, mean), (other_spread, other_mean) = (
        torch.std_mean(field.double(), (0, 2, 3), correction=0) for field in (first, second)
    )
    spread = torch.maximum(spread, other_spread)
    return bool((((mean - other_mean).abs() > _APART * spread) & (spread > 0)).any())


def estimate_statistics(samples: Samples) -> Statistics:
    """Over the frames of up to MAX_SAMPLES evenly spaced samples, with every point alike."""
    data, task = samples.data, samples.data.task
    values: dict[str, _Moments] = defaultdict(_Moments)
    changes: dict[str, _Moments] = defaultdict(_Moments)
    for name, field in data.domain.statics.items():
        values[name].add(field)
    first: tuple[int, Any, Frame] | None = None
    for position in samples.spread(MAX_SAMPLES):
        member, time = samples.windows[position]
        now = data.frame(time, task.inputs, member)
        later = data.frame(time + task.step, samples.later_names, member)
        # Statistics of files in different units would fit both, and so hide the mistake.
        first = first or (member, time, dict(now))
        for name in later.keys() & first[2].keys() & MODEL_UNITS.keys():
            if _are_apart(first[2][name], later[name]):
                ours = data.origin(name, first[1], first[0])
                theirs = data.origin(name, time + task.step, member)
                raise InputError(
                    f"{ours} at {first[1]} and {theirs} at {time + task.step} are too far apart "
                    "to be in the same units; give each its `units`"
                )
        for frame, when in ((now, time), (later, time + task.step)):
            absent = set(task.variables) - set(frame) - set(CLOCK)
            times = np.array([when], "datetime64[s]")
            frame |= compute_forcings(absent, times, data.domain.grid, torch.device("cpu"))
            for name, field in frame.items():
                values[name].add(field)
        for name in now.keys() & set(task.targets):
            changes[name].add(later[name] - now[name])

    def dataset(vectors: dict[str, Any], of_clock: float | None = None) -> xr.Dataset:
        # The clock's own moments: a short period would not show its range.
        clock = {} if of_clock is None else {name: [of_clock] for name in CLOCK}
        arrays = {name: np.array(vector, np.float32) for name, vector in (vectors | clock).items()}
        return xr.Dataset(
            {
                name: ("level", array) if name in data.domain.upper_air else ((), array[0])
                for name, array in sorted(arrays.items())
            },
            {"level": np.array(task.levels, np.int32)} if task.levels else {},
        )

    return Statistics(
        dataset({name: moments.mean for name, moments in values.items()}, 0.0),
        dataset({name: moments.spread for name, moments in values.items()}, 0.5**0.5),
        dataset({name: moments.spread for name, moments in changes.items()}),
    )
