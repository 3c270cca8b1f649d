"""The windows of frames that the data holds, and the order in which training meets them."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.forcings import Times
from meshfuse.graphcast.training.coverage import check_member, check_unread_files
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


def fingerprint(numbers: NDArray[np.int64]) -> str:
    """Of `Samples.numbers`."""
    return f"{len(numbers)} ({hashlib.sha256(numbers.tobytes()).hexdigest()[:16]})"


class Samples:
    """Each is a member and the time of its newest input, with all its frames within `period`."""

    def __init__(self, data: Data, steps: int, period: Period | None, purpose: str) -> None:
        self.data, self.steps, task = data, steps, data.task
        self.later_names = (*task.targets, *task.forcings)
        self._offsets = task.step * np.arange(1 - task.history, steps + 1)  # of a sample's frames
        self._need = (
            f"{purpose} needs {task.history + steps} frames in a row, {task.step_hours} h apart"
        )

        def in_period(times: pd.DatetimeIndex) -> pd.DatetimeIndex:
            return times if period is None else times[(times >= period[0]) & (times <= period[1])]

        newest, self.readable = [], []  # the second has each member's frames, in a sample or not
        for member in range(data.members):
            inputs, later = (
                in_period(data.times(names, member)) for names in (task.inputs, self.later_names)
            )
            found = [
                (inputs + at).isin(later if at.astype(int) > 0 else inputs) for at in self._offsets
            ]
            newest.append(inputs[np.all(found, 0)])
            self.readable.append(inputs.union(later))
        self._take(newest)
        for member, used in enumerate(self.frames):
            check_member(data, member, used, in_period)
        check_unread_files(data, in_period)
        if not self.windows:
            has = f"{len(inputs)} frames"
            if len(inputs) > 1:
                gap = (inputs[1] - inputs[0]) / pd.Timedelta(hours=1)
                has += f" from {inputs[0]} to {inputs[-1]}, with a time step of {gap:g} h"
            whose = "the data" if period is None else "its period"
            raise InputError(f"{self._need}, and {whose} has {has}")

    def _take(self, newest: list[pd.DatetimeIndex]) -> None:
        self._newest = newest
        self.windows = [(member, time) for member, times in enumerate(newest) for time in times]
        # For each member, the times of all frames of its samples.
        self.frames = [
            pd.DatetimeIndex(np.unique(times.to_numpy()[:, None] + self._offsets))
            for times in newest
        ]

    def without(self, excluded: Sequence[pd.DatetimeIndex]) -> "Samples":
        """Those that have no frame at these times, which are given for each member."""
        rest = copy.copy(self)
        rest._take(
            [
                times[~np.any([(times + at).isin(banned) for at in self._offsets], 0)]
                for times, banned in zip(self._newest, excluded, strict=True)
            ]
        )
        if not rest.windows:
            raise InputError(
                f"{self._need}, and has none outside the validation's frames, which are never "
                "trained on; give [validation] other files or a shorter period"
            )
        return rest

    def __len__(self) -> int:
        return len(self.windows)

    def numbers(self) -> NDArray[np.int64]:
        """[samples, 2]: the member, and the time in seconds."""
        return np.array([(member, time.timestamp()) for member, time in self.windows], "<i8")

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
