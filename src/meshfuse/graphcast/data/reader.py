"""The frames that a task needs, from any number of files."""

import os
from collections.abc import Hashable, Iterable, Sequence
from datetime import date
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from meshfuse.files import PathLike
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.opening import open_datasets
from meshfuse.graphcast.data.variable import Source, Variable, find_pieces
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.variables import CLOCK, SOLAR, UPPER_AIR, Frame

Given = PathLike | xr.Dataset
_IN_MEMORY = "the dataset"


def _open_all(sources: Given | Iterable[Given]) -> list[Source]:
    opened: list[Source] = []
    for source in [sources] if isinstance(sources, str | os.PathLike | xr.Dataset) else sources:
        if isinstance(source, xr.Dataset):
            opened.append((_IN_MEMORY, source))
        else:
            opened += [(repr(str(source)), dataset) for dataset in open_datasets(Path(source))]
    for at, (name, data) in enumerate(opened):
        dated = data.set_coords([key for key in conventions.VALID_TIME if key in data.variables])
        dated.set_close(None if name == _IN_MEMORY else data.close)
        opened[at] = name, dated
    return opened


def _member_labels(variables: Iterable[Variable]) -> list[Hashable]:
    """In the files' order; sorted, if an ensemble comes in parts, as control and perturbed."""
    lists = [piece.members for v in variables if not v.is_static for piece in v.pieces]
    longest: list[Hashable] = max(lists, key=len, default=[])
    everyone = {label for labels in lists for label in labels}
    if len(everyone) > len(longest):
        return sorted(everyone, key=lambda label: (len(str(label)), str(label)))
    return longest or [None]


def _with_aliases(name: str) -> str:
    aliases = conventions.ALIASES.get(name)
    kind = " on pressure levels" if name in UPPER_AIR else ""
    return f"{name} (or {aliases[0]}{kind})" if aliases else name


def as_timestamp(time: Any) -> pd.Timestamp:
    """In UTC, without a zone."""
    try:
        stamp = pd.Timestamp(time if isinstance(time, str | date | np.datetime64) else None)
    except ValueError:
        stamp = pd.NaT
    if stamp is pd.NaT:
        raise InputError(f"{time!r} is no date and time")
    return stamp.tz_convert(None) if stamp.tzinfo else stamp


def _hours(span: pd.Timedelta) -> str:
    return f"{span / pd.Timedelta(hours=1):g} h"


class Data:
    """Weather on a global grid, read lazily. With `resolution`, a finer grid is interpolated.

    An ensemble's members, or the entries of a `batch` axis, are numbered from zero.
    """

    def __init__(
        self, sources: Given | Iterable[Given], task: Task, *, resolution: float | None = None
    ) -> None:
        self.task = task
        self._opened = opened = _open_all(sources)
        found = {name: find_pieces(name, opened) for name in task.variables if name not in CLOCK}
        self._absent = [name for name, pieces in found.items() if not pieces]
        self._present = sorted({str(key) for _, data in opened for key in data.data_vars})
        self._require({*task.inputs, *task.forcings} - {SOLAR})
        self._variables = {
            name: Variable(name, pieces, task.levels) for name, pieces in found.items() if pieces
        }
        pieces = [piece for variable in self._variables.values() for piece in variable.pieces]
        self._labels = _member_labels(self._variables.values())
        self.members = len(self._labels)
        self._grid = self._choose_grid({p.what: p.grid for p in pieces if p.grid}, resolution)
        statics = [name for name, variable in self._variables.items() if variable.is_static]
        if still := set(statics) & set(task.targets):
            raise InputError(f"the targets {listed(sorted(still))} have no time axis")
        upper_air = {name for name, variable in self._variables.items() if variable.has_levels}
        upper_air |= set(self._absent) & set(UPPER_AIR)
        self.domain = Domain(self._grid, self._read(statics, 0, None), frozenset(upper_air))
        self._times: dict[tuple[str, int], pd.DatetimeIndex] = {}

    def close(self) -> None:
        for _, dataset in self._opened:
            dataset.close()

    def _require(self, names: Iterable[str]) -> None:
        if missing := sorted(set(names).intersection(self._absent)):
            lacks = listed(map(_with_aliases, missing), 20)
            raise InputError(f"the data lacks {lacks}; it has {listed(self._present, 20)}")

    @staticmethod
    def _choose_grid(grids: dict[str, Grid], resolution: float | None) -> Grid:
        if resolution is not None:
            target = Grid.regular(resolution)
            for what, grid in grids.items():
                if len(grid.lon) < len(target.lon) or len(grid.lat) + 1 < len(target.lat):
                    raise InputError(f"{what} is on a grid of {grid}, coarser than {resolution:g}°")
            return target
        if not grids:
            raise InputError("no variable of the data has a latitude and a longitude")
        first, target = next(iter(grids.items()))
        for what, grid in grids.items():
            if not grid.matches(target):
                raise InputError(
                    f"{first} and {what} are on different grids, {target} and {grid}; "
                    "give a resolution to interpolate both to"
                )
        return target

    def _stored(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have to be read for each frame."""
        skipped = {SOLAR, *CLOCK, *self.domain.statics}
        needed = sorted(set(names) - skipped)
        if unknown := [name for name in needed if name not in self.task.variables]:
            raise InputError(f"the task has no {listed(unknown)}")
        self._require(needed)
        return needed

    def _times_of(self, name: str, member: int) -> pd.DatetimeIndex:
        if not 0 <= member < self.members:
            raise InputError(f"there is no member {member}: the data has {self.members}")
        if (name, member) not in self._times:
            self._times[name, member] = self._variables[name].times(self._labels[member])
        return self._times[name, member]

    def times(self, names: Iterable[str] | None = None, member: int = 0) -> pd.DatetimeIndex:
        """When all of `names`, by default the task's inputs, are there."""
        stored = self._stored(self.task.inputs if names is None else names)
        stored = stored or [n for n, variable in self._variables.items() if not variable.is_static]
        each = [self._times_of(name, member) for name in stored] or [pd.DatetimeIndex([])]
        return pd.DatetimeIndex(reduce(pd.Index.intersection, each)).sort_values()

    def require_times(
        self, names: Iterable[str], times: Sequence[pd.Timestamp], member: int = 0
    ) -> None:
        for name in self._stored(names):
            present = self._times_of(name, member)
            whose = f" of member {self._labels[member]}" if self.members > 1 else ""
            if missing := [time for time in times if time not in present]:
                span = (
                    f"{len(present)} from {present[0]} to {present[-1]}" if len(present) else "none"
                )
                raise InputError(
                    f"the data has no {self._variables[name]}{whose} at {listed(missing, 3)}; "
                    f"its frames are {span}"
                )

    def _read(self, names: Iterable[str], member: int, time: pd.Timestamp | None) -> Frame:
        frame = {}
        for name in names:
            values = self._variables[name].read(self._grid, self._labels[member], time)
            if name == SOLAR and np.isnan(values).all():
                continue  # a placeholder for a time without data
            self._variables[name].require_finite(values, self._labels[member], time)
            frame[name] = torch.from_numpy(np.ascontiguousarray(values)).view(1, *values.shape)
        return frame

    def frame(self, time: Any, names: Iterable[str] | None = None, member: int = 0) -> Frame:
        """`names`, by default all of the task's, as a batch of one on the CPU.

        Static fields and the clock are left to the model, and so is the sun if it is not there.
        """
        wanted, when = set(self.task.variables if names is None else names), as_timestamp(time)
        self.require_times(wanted, [when], member)
        has_sun = SOLAR in wanted & self._variables.keys() and when in self._times_of(SOLAR, member)
        return self._read(self._stored(wanted) + [SOLAR] * has_sun, member, when)

    def first_start(self, member: int = 0) -> pd.Timestamp:
        """The newest of the first input frames, which have to be one step apart."""
        needed, step = self.task.history, pd.Timedelta(self.task.step)
        times = self.times(member=member)[:needed]
        if len(times) < needed:
            counts = (
                f"{self._variables[name]} {len(self._times_of(name, member))}"
                for name in self._stored(self.task.inputs)
            )
            raise InputError(
                f"the model needs {needed} frames with every input, and the data has {len(times)}. "
                f"Frames by variable: {listed(counts)}"
            )
        for gap in times[1:] - times[:-1]:
            if gap != step:
                hint = "; give a start time to pick frames by" if not step % gap else ""
                raise InputError(
                    f"the data's time step is {_hours(gap)}, and the model's {_hours(step)}{hint}"
                )
        return times[-1]

    def history(self, start: Any = None, member: int = 0) -> tuple[list[Frame], pd.Timestamp]:
        """The input frames that end at `start`, or the first ones; and the time of the newest."""
        newest = self.first_start(member) if start is None else as_timestamp(start)
        times = [newest - age * self.task.step for age in reversed(range(self.task.history))]
        self.require_times(self.task.inputs, times, member)
        return [self.frame(time, self.task.inputs, member) for time in times], newest
