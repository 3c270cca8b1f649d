"""What a forecast reads of its data: checking it first, and then reading ahead of the model."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from meshfuse.arrays import Singles
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.transfer import read_ahead
from meshfuse.graphcast.variables import Frame

# So much of the input is read before the first step, to find NaNs early, and is kept until it is
# used. The rest is checked as it is read: reading it twice would take as long as forecasting.
_CHECKED_BYTES = 2 << 30
_CHECKSUM_POINTS = 4_000_000  # of a variable in one frame; past it, only the middle level counts
_FORCINGS_AHEAD = 4  # steps, which outlast the reading of one variable of the next history


class Entry(NamedTuple):
    """One forecast."""

    start: pd.Timestamp
    member: int  # its place in the data
    number: Hashable | None  # what the data calls that member


def list_entries(data: Data, starts: Sequence[pd.Timestamp]) -> list[Entry]:
    """Each member from each start, or without any, each member from its first frames."""
    return [
        Entry(
            data.first_start(member) if start is None else start, member, data.member_number(member)
        )
        for start in starts or [None]
        for member in range(data.members)
    ]


class Feed:
    """`files` is the one thread that may touch the files, since HDF5 allows no more."""

    def __init__(self, data: Data, steps: int) -> None:
        self.data, self.task, self.steps = data, data.task, steps
        self._kept: dict[Entry, list[Frame]] = {}
        self._checksums: dict[Entry, str] = {}

    def _times(self, entry: Entry, first: int, last: int) -> list[pd.Timestamp]:
        return [entry.start + step * self.task.step for step in range(first, last + 1)]

    def _past(self, entry: Entry) -> list[pd.Timestamp]:
        return self._times(entry, 1 - self.task.history, 0)

    def require_times(self, entries: Sequence[Entry]) -> None:
        has_forcings = bool(self.data.stored(self.task.forcings))
        for entry in entries:
            self.data.require_times(self.task.inputs, self._past(entry), entry.member)
            if has_forcings:
                future = self._times(entry, 1, self.steps)
                self.data.require_times(self.task.forcings, future, entry.member)

    def check_values(self, entries: Sequence[Entry]) -> None:
        """Read the first entry's input, and that of as many more as fit the limit."""
        for count, entry in enumerate(entries, 1):
            history, _ = self.data.history(entry.start, entry.member)
            size = sum(values.nbytes for frame in history for values in frame.values())
            for time in self._times(entry, 1, self.steps):
                frame = self.data.frame(time, self.task.forcings, entry.member)
                size += sum(values.nbytes for values in frame.values())
            self._kept[entry] = history
            if (count + 1) * size > _CHECKED_BYTES:
                break

    def _read_frame(self, files: Executor, time: pd.Timestamp, member: int) -> Frame:
        """One variable at a time, so that writes and forcings never wait long for `files`."""
        frame: Frame = {}
        for name in self.task.inputs:
            frame |= files.submit(self.data.frame, time, [name], member).result()
        return frame

    def history(self, files: Executor, entry: Entry) -> list[Frame]:
        times = self._past(entry)
        frames = self._kept.pop(entry, None)
        frames = frames or [self._read_frame(files, time, entry.member) for time in times]
        by_time = dict(zip(times, frames, strict=True))
        self._checksums[entry] = self._checksum(
            entry, lambda name, time, levels: by_time[time][name][0, levels].numpy()
        )
        return frames

    def forcings(
        self, files: Executor, entry: Entry, move: Callable[[Frame], Frame]
    ) -> Iterator[Frame]:
        def read(time: pd.Timestamp) -> Frame:
            return move(self.data.frame(time, self.task.forcings, entry.member))

        return read_ahead(files, read, self._times(entry, 1, self.steps), _FORCINGS_AHEAD)

    def _checksum(self, entry: Entry, field: Callable[[str, pd.Timestamp, slice], Singles]) -> str:
        data, checksum = self.data, 0
        for name in sorted(data.domain.statics):
            checksum = zlib.crc32(data.domain.statics[name].numpy().data, checksum)
        for name in data.stored(self.task.inputs):
            count = len(data.variable(name, entry.member)[0].levels)
            is_large = count * math.prod(data.domain.grid.shape) > _CHECKSUM_POINTS
            levels = slice(count // 2, count // 2 + 1) if is_large else slice(None)
            for time in self._past(entry):
                checksum = zlib.crc32(
                    np.ascontiguousarray(field(name, time, levels)).data, checksum
                )
        return f"{checksum:08x}"

    def checksum(self, entry: Entry, files: Executor | None = None) -> str:
        """Of the static fields and the input frames, to tell later whether they have changed.

        It reads them only if `history` has not, as for another rank's entry.
        """

        def field(name: str, time: pd.Timestamp, levels: slice) -> Singles:
            some = self.data.variable(name, entry.member)[0].levels[levels]
            read = partial(self.data.field, name, time, entry.member, some, check=False)
            return files.submit(read).result() if files else read()

        return self._checksums.pop(entry, None) or self._checksum(entry, field)
