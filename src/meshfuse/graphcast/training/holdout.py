"""Which frames of the training data are the validation's too, and so must not be trained on."""

from functools import cache

import numpy as np
import pandas as pd

from meshfuse.arrays import Singles
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.training.samples import Samples

_COMPARED_TIMES = 32
_SAME = 1e-3  # of a field's range, which allows for packing


def shared_frames(data: Data, held_out: Samples) -> list[pd.DatetimeIndex]:
    """For each member of `data`, the times of the frames that `held_out` also has.

    Values are compared, since the same frames may come from a copy of a file. Another member of
    an ensemble, or another analysis of the same dates, is other data.
    """
    if held_out.data is data:
        return held_out.readable
    name = data.task.targets[0]

    @cache
    def field(source: Data, member: int, time: pd.Timestamp) -> Singles:
        levels = source.variable(name, member)[0].levels[:1]
        return source.field(name, time, member, levels, check=False)

    def are_same(member: int, other: int, time: pd.Timestamp) -> bool:
        ours, theirs = field(data, member, time), field(held_out.data, other, time)
        known = ours[~np.isnan(ours)]  # the rest is masked
        limit = _SAME * np.ptp(known) if known.size else 0
        return bool(np.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True))

    shared = [pd.DatetimeIndex([])] * data.members
    for member in range(data.members):
        for other, frames in enumerate(held_out.readable):
            both = frames.intersection(data.times([name], member))
            places = np.linspace(0, len(both) - 1, min(_COMPARED_TIMES, len(both))).astype(int)
            if any(are_same(member, other, time) for time in both[places]):
                shared[member] = shared[member].union(frames)
    return shared
