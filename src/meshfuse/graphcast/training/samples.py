"""The windows of frames that the data holds, and the order in which training meets them."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.forcings import Times
from meshfuse.graphcast.variables import Frame

Period = tuple[datetime, datetime]


class Batch(NamedTuple):
    history: list[Frame]
    time: Times
    truth: list[Frame]


def _joined(frames: Sequence[Frame]) -> Frame:
    """Where the sun's radiation is not stored for all, the model computes it for all."""
    if len(frames) == 1:
        return frames[0]
    shared = [name for name in frames[0] if all(name in frame for frame in frames)]
    return {name: torch.cat([frame[name] for frame in frames]) for name in shared}


class Samples:
    """Each is a member and the time of its newest input, with all its frames within `period`.

    None has a frame within `excluded`.
    """

    def __init__(
        self,
        data: Data,
        steps: int,
        period: Period | None,
        purpose: str,
        excluded: Period | None = None,
    ) -> None:
        self.data, self.steps, task = data, steps, data.task
        self.later_names = (*task.targets, *task.forcings)
        self.windows: list[tuple[int, pd.Timestamp]] = []
        for member in range(data.members):
            inputs, later = data.times(task.inputs, member), data.times(self.later_names, member)
            if period is not None:
                inputs, later = (t[(t >= period[0]) & (t <= period[1])] for t in (inputs, later))
            if excluded is not None:
                inputs, later = (t[(t < excluded[0]) | (t > excluded[1])] for t in (inputs, later))
            whole = np.ones(len(inputs), bool)
            for offset in range(1 - task.history, steps + 1):
                whole &= (inputs + offset * task.step).isin(later if offset > 0 else inputs)
            self.windows += [(member, time) for time in inputs[whole]]
        if not self.windows:
            found = f"{len(inputs)} frames"
            found += " outside the validation's period" * (excluded is not None)
            if len(inputs) > 1:
                gap = (inputs[1] - inputs[0]) / pd.Timedelta(hours=1)
                found += f" from {inputs[0]} to {inputs[-1]}, with a time step of {gap:g} h"
            raise InputError(
                f"{purpose} needs {task.history + steps} frames in a row, {task.step_hours} h "
                f"apart, and {'the data' if period is None else 'its period'} has {found}"
            )

    def __len__(self) -> int:
        return len(self.windows)

    def fingerprint(self) -> str:
        numbers = np.array([(member, time.timestamp()) for member, time in self.windows], "<i8")
        return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]

    def spread(self, most: int) -> list[int]:
        """At most so many positions, evenly spaced."""
        return np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(int).tolist()

    def shuffled(self, seed: int, start: int, count: int) -> list[int]:
        """Part of an endless sequence of shuffled epochs: a resumed run needs no random state."""
        places = [divmod(draw, len(self)) for draw in range(start, start + count)]
        orders = {
            epoch: np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(self)), kind="stable")
            for epoch in {epoch for epoch, _ in places}
        }
        return [int(orders[epoch][place]) for epoch, place in places]

    def read(self, positions: Sequence[int], move: Callable[[Frame], Frame] = dict) -> Batch:
        task, windows = self.data.task, [self.windows[position] for position in positions]

        def frames(offset: int) -> Frame:
            names = self.later_names if offset > 0 else task.inputs
            each = [self.data.frame(t + offset * task.step, names, member) for member, t in windows]
            return move(_joined(each))

        return Batch(
            [frames(offset) for offset in range(1 - task.history, 1)],
            np.array([time for _, time in windows], "datetime64[s]"),
            [frames(offset) for offset in range(1, self.steps + 1)],
        )
