"""Getting the total over one window of time from totals over others.

Windows that adjoin are added: 0-3 h and 3-6 h give 0-6 h. Two windows of one forecast that begin
together are differenced: 0-12 h less 0-6 h gives 6-12 h. Times are whole seconds here.
"""

from collections import Counter
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from meshfuse.graphcast.data.piece import Records


class Window(NamedTuple):
    start: int
    end: int
    lead: int  # at its end; zero if the file gives none


class Tiling:
    """How the windows of `records`, which all have a start, make up windows of `length`."""

    def __init__(self, records: Records, length: int) -> None:
        columns = {"start": "start", "end": "time", "lead": "lead"}
        stored = pd.DataFrame({k: records[name].astype(np.int64) for k, name in columns.items()})
        stored = stored[stored["start"] < stored["end"]].drop_duplicates().sort_values("end")
        # A tile is the time from `begin` to `end`. It is a stored window, less the stored window
        # from `start` to `begin` if those differ.
        base = (stored["end"] - stored["lead"]).where(stored["lead"] > 0, stored["start"])
        earlier = stored["end"].groupby([stored["start"], base]).shift().dropna().astype(np.int64)
        tiles = pd.concat(
            [stored.assign(begin=stored["start"]), stored.loc[earlier.index].assign(begin=earlier)]
        )
        tiles = tiles[tiles["end"] - tiles["begin"] <= length].sort_values("end")
        self._tiles = tiles[["begin", "start", "end", "lead"]].to_numpy(np.int64)
        self._tile_ends = np.ascontiguousarray(self._tiles[:, 2])
        self.length = length

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """In order, the times at which a window of the wanted length can be made to end."""
        begins, _, ends, _ = self._tiles.T
        by_size = {int(size): ends[ends - begins == size] for size in np.unique(ends - begins)}

        @cache
        def reached(length: int) -> NDArray[np.int64]:
            found = [
                own if size == length else own[np.isin(own - size, reached(length - size))]
                for size, own in by_size.items()
                if size <= length
            ]
            return np.unique(np.concatenate([ends[:0], *found]))

        return reached(self.length)

    def terms(self, end: int) -> dict[Window, int]:
        """The stored windows, each with its sign, that add up to the window that ends at `end`.

        The newest forecasts are used, and then the fewest windows.
        """
        first, last = self._tile_ends.searchsorted([end - self.length, end], "right")
        # For each time reached: the age of the forecasts used, the count of terms, and the terms.
        reached: dict[int, tuple[int, int, Any]] = {end - self.length: (0, 0, Counter())}
        for begin, start, stop, lead in self._tiles[first:last].tolist():
            if begin not in reached:
                continue
            age, _, terms = reached[begin]
            terms = terms.copy()
            terms[Window(start, stop, lead)] += 1
            if begin != start:
                terms[Window(start, begin, max(lead - (stop - begin), 0))] -= 1
            age += (stop - begin) * (end - stop + lead if lead else 0)
            count = sum(sign != 0 for sign in terms.values())
            if stop not in reached or (age, count) < reached[stop][:2]:
                reached[stop] = age, count, terms
        return {window: sign for window, sign in reached[end][2].items() if sign}
