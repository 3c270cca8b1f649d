"""Statistics from the training data, where none are given."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from meshfuse.graphcast.forcings import compute_forcings
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.training.samples import Samples
from meshfuse.graphcast.variables import CLOCK

MAX_SAMPLES = 200


@dataclass
class _Moments:
    """For each level. Fields are merged by their means, so a large mean costs no precision."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the deviations, summed over fields

    def add(self, field: Tensor) -> None:
        variance, mean = torch.var_mean(field.double(), (0, 2, 3), correction=0)
        self.count += 1
        shift = mean.numpy() - self.mean
        self.mean = self.mean + shift / self.count
        self.squares = self.squares + variance.numpy() + shift**2 * (1 - 1 / self.count)

    @property
    def spread(self) -> Any:
        """One where the values do not vary, which leaves them as they are."""
        spread = np.sqrt(self.squares / self.count)
        return np.where(spread > 1e-7 * abs(self.mean), spread, 1.0)


def estimate_statistics(samples: Samples) -> Statistics:
    """Over the frames of up to MAX_SAMPLES evenly spaced samples, with every point alike."""
    data, task = samples.data, samples.data.task
    values: dict[str, _Moments] = defaultdict(_Moments)
    changes: dict[str, _Moments] = defaultdict(_Moments)
    for name, field in data.domain.statics.items():
        values[name].add(field)
    for position in samples.spread(MAX_SAMPLES):
        member, time = samples.windows[position]
        now = data.frame(time, task.inputs, member)
        later = data.frame(time + task.step, samples.later_names, member)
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
