"""The frames that a task needs, from any number of files."""

import warnings
from collections.abc import Collection, Hashable, Iterable, Sequence
from datetime import date
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch

from meshfuse.arrays import Singles
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.accumulations import Precipitation, StatedWindow, Sun, parse_window
from meshfuse.graphcast.data.climate import Climate
from meshfuse.graphcast.data.inputs import Given, Inputs
from meshfuse.graphcast.data.padding import without_padding
from meshfuse.graphcast.data.piece import Piece
from meshfuse.graphcast.data.units import MODEL_UNITS
from meshfuse.graphcast.data.variable import Level, Mask, Variable, find_pieces
from meshfuse.graphcast.errors import InputError, InputWarning, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.variables import CLOCK, PRECIPITATION, SOLAR, UPPER_AIR, Frame


def _variable(name: str, pieces: list[Piece], task: Task, window: StatedWindow | None) -> Variable:
    if name == PRECIPITATION:
        return Precipitation(pieces, window)
    return Sun(pieces) if name == SOLAR else Variable(name, pieces, task.levels)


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
    `precipitation_window` is for files that do not say what their precipitation adds up: a number
    of hours, or "start" for totals since the start of each forecast. With `statistics`, a field
    that is absurdly far from them is refused when it is read.

    A user's own variable may have NaN at the same points at all times. `masked` limits that to the
    variables that it names. With `skip_padding`, the times at either end of a series at which a
    variable is NaN everywhere are left out.
    """

    def __init__(
        self,
        sources: Given | Iterable[Given] | Inputs,
        task: Task,
        *,
        resolution: float | None = None,
        precipitation_window: int | str | None = None,
        statistics: Statistics | None = None,
        masked: Collection[str] | None = None,
        skip_padding: bool = False,
    ) -> None:
        self.task, self._skips_padding = task, skip_padding
        window = None if precipitation_window is None else parse_window(precipitation_window)
        self.inputs = sources if isinstance(sources, Inputs) else Inputs(sources)
        self.sources = opened = self.inputs.sources
        found = {name: find_pieces(name, opened) for name in task.variables if name not in CLOCK}
        if SOLAR in found:
            found[SOLAR] = list(filter(Sun.can_use, found[SOLAR]))
        self._absent = [name for name, pieces in found.items() if not pieces]
        self._present = sorted({str(key) for _, data in opened for key in data.data_vars})
        self._require({*task.inputs, *task.forcings} - {SOLAR})
        self._variables = {
            name: _variable(name, pieces, task, window) for name, pieces in found.items() if pieces
        }
        pieces = [piece for variable in self._variables.values() for piece in variable.pieces]
        self._labels = _member_labels(self._variables.values())
        self.members = len(self._labels)
        self._climate: Climate | None = None
        self._grid = self._choose_grid({p.what: p.grid for p in pieces if p.grid}, resolution)
        statics = [name for name, variable in self._variables.items() if variable.is_static]
        if still := set(statics) & set(task.targets):
            raise InputError(f"the targets {listed(sorted(still))} have no time axis")
        upper_air = {name for name, variable in self._variables.items() if variable.has_levels}
        upper_air |= set(self._absent) & set(UPPER_AIR)
        own = self._variables.keys() - conventions.ALIASES.keys()
        masks = self._find_masks(own if masked is None else own & set(masked))
        self.domain = Domain(self._grid, self._read(statics, 0, None), frozenset(upper_air), masks)
        self._times: dict[tuple[str, int], pd.DatetimeIndex] = {}
        if statistics is not None:
            self.check_against(statistics)

    def _filled_times(self, name: str, member: int) -> pd.DatetimeIndex:
        variable, label = self.variable(name, member)

        def is_blank(time: pd.Timestamp) -> bool:
            levels = (variable.read(self._grid, label, time, [level]) for level in variable.levels)
            return all(np.isnan(values).all() for values in levels)

        return without_padding(variable.times(label), is_blank)

    def _find_masks(self, names: Iterable[str]) -> Frame:
        """From each variable's first field. Every later one is compared with it as it is read."""
        masks = {}
        for name in sorted(names):
            variable, label = self.variable(name, 0)
            for time in [None] if variable.is_static else self._filled_times(name, 0)[:1]:
                missing = np.isnan(variable.read(self._grid, label, time))
                if missing.any() and not missing.all():
                    variable.mask = Mask(missing, time)
                    masks[name] = torch.from_numpy(np.ascontiguousarray(missing))[None]
        return masks

    def description(self, name: str) -> tuple[str, dict[str, object]]:
        """The units in which a variable is read, and its attributes in the first of its files."""
        if (variable := self._variables.get(name)) is None:
            return MODEL_UNITS.get(name, ""), {}
        return variable.units, variable.pieces[0].array.attrs

    def check_against(self, statistics: Statistics) -> None:
        """From now on, refuse a field that is absurdly far from these statistics."""
        self._climate = Climate(statistics, self.task.levels)
        for name, values in self.domain.statics.items():
            self._require_plausible(name, values[0].numpy(), 0, None)

    def sources_read(self) -> set[str]:
        """Those of `sources` that hold some variable of the task."""
        return {piece.source for variable in self._variables.values() for piece in variable.pieces}

    def member_number(self, member: int) -> Hashable | None:
        """What the files call this member, or None if they hold no ensemble."""
        label = self._labels[member]
        pieces = (p for v in self._variables.values() if not v.is_static for p in v.pieces)
        numbers = (piece.number_of(label) for piece in pieces if piece.holds(label))
        return next((number for number in numbers if number is not None), label)

    def close(self) -> None:
        self.inputs.close()

    def _require(self, names: Iterable[str]) -> None:
        if missing := sorted(set(names).intersection(self._absent)):
            lacks = listed(map(_with_aliases, missing), 20)
            raise InputError(
                f"the data lacks {lacks}; it has {listed(self._present, 20)} in {self.inputs}"
            )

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

    def stored(self, names: Iterable[str]) -> list[str]:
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
            times = stored = self._variables[name].times(self._labels[member])
            if self._skips_padding and name != SOLAR:  # a blank sun is computed
                times = self._filled_times(name, member)
            if len(times) < len(stored):
                warnings.warn(
                    f"{self._variables[name]} has values only from {times[0]} to {times[-1]}; the "
                    f"{len(stored) - len(times):,} times of NaN around them are taken as padding",
                    InputWarning,
                    stacklevel=2,
                )
            self._times[name, member] = times
        return self._times[name, member]

    def times(self, names: Iterable[str] | None = None, member: int = 0) -> pd.DatetimeIndex:
        """When all of `names`, by default the task's inputs, are there."""
        stored = self.stored(self.task.inputs if names is None else names)
        stored = stored or [n for n, variable in self._variables.items() if not variable.is_static]
        each = [self._times_of(name, member) for name in stored] or [pd.DatetimeIndex([])]
        return pd.DatetimeIndex(reduce(pd.Index.intersection, each)).sort_values()

    def variable(self, name: str, member: int) -> tuple[Variable, Hashable]:
        """One of the `stored` variables, and the label by which it knows this member."""
        return self._variables[name], self._labels[member]

    def origin(self, name: str, time: pd.Timestamp | None, member: int) -> str:
        """The variable and the files that hold it at that time, for a message."""
        return self._variables[name].origin(self._labels[member], time)

    def why_lacking(self, names: Iterable[str], time: pd.Timestamp, member: int) -> str | None:
        """The cause, where a file holds one of `names` at that time and it cannot be used."""
        lacking = (name for name in self.stored(names) if time not in self._times_of(name, member))
        causes = (self._variables[name].why_lacking(self._labels[member], time) for name in lacking)
        return next(filter(None, causes), None)

    def require_times(
        self, names: Iterable[str], times: Sequence[pd.Timestamp], member: int = 0
    ) -> None:
        for name in self.stored(names):
            present = self._times_of(name, member)
            whose = f" of member {self._labels[member]}" if self.members > 1 else ""
            if missing := [time for time in times if time not in present]:
                if cause := self.why_lacking([name], missing[0], member):
                    raise InputError(cause)
                span = (
                    f"{len(present)} from {present[0]} to {present[-1]}" if len(present) else "none"
                )
                raise InputError(
                    f"the data has no {self._variables[name]}{whose} at {listed(missing, 3)}; "
                    f"its frames are {span}"
                )

    def _require_plausible(
        self, name: str, values: Singles, member: int, time: pd.Timestamp | None
    ) -> None:
        variable = self._variables[name]
        if self._climate and (cause := self._climate.why_far(name, values, variable.has_levels)):
            raise InputError(
                f"{self.origin(name, time, member)} {cause}"
                + ("" if time is None else f" at {time}")
                + "; give the variable its right `units`, or use the model's own statistics"
            )

    def field(
        self, name: str, time: pd.Timestamp, member: int, levels: Sequence[Level], check: bool
    ) -> Singles:
        """Some levels of one variable. With `check`, values that are not finite are refused."""
        variable, label = self.variable(name, member)
        values = variable.read(self._grid, label, time, levels)
        if check:
            variable.require_finite(values, label, time, levels)
        return values

    def _read(self, names: Iterable[str], member: int, time: pd.Timestamp | None) -> Frame:
        frame = {}
        for name in names:
            values = self._variables[name].read(self._grid, self._labels[member], time)
            if name == SOLAR and np.isnan(values).all():
                continue  # the model computes it
            self._variables[name].require_finite(values, self._labels[member], time)
            self._require_plausible(name, values, member, time)
            frame[name] = torch.from_numpy(np.ascontiguousarray(values)).view(1, *values.shape)
        return frame

    def frame(self, time: Any, names: Iterable[str] | None = None, member: int = 0) -> Frame:
        """`names`, by default all of the task's, as a batch of one on the CPU.

        Static fields and the clock are left to the model, and so is the sun if it is not there.
        """
        wanted, when = set(self.task.variables if names is None else names), as_timestamp(time)
        self.require_times(wanted, [when], member)
        has_sun = SOLAR in wanted & self._variables.keys() and when in self._times_of(SOLAR, member)
        return self._read(self.stored(wanted) + [SOLAR] * has_sun, member, when)

    def _require_no_earlier(self, times: pd.DatetimeIndex, member: int) -> None:
        """`times` are the first whole frames. Refuse to pass over one that is only unreadable."""
        names, step = self.stored(self.task.inputs), pd.Timedelta(self.task.step)
        for name in names:
            variable, label = self.variable(name, member)
            if len(times) < self.task.history:
                passed = variable.stored_times(label).difference(self._times_of(name, member))[:1]
            else:
                passed = variable.partial_times(label)
                passed = passed[(passed < times[0]) & ((passed - times[0]) % step == 0 * step)]
            for time in passed:
                if cause := self.why_lacking([name], time, member):
                    raise InputError(cause)

    def first_start(self, member: int = 0) -> pd.Timestamp:
        """The newest of the first input frames, which have to be one step apart."""
        needed, step = self.task.history, pd.Timedelta(self.task.step)
        times = self.times(member=member)[:needed]
        self._require_no_earlier(times, member)
        if len(times) < needed:
            counts = (
                f"{self._variables[name]} {len(self._times_of(name, member))}"
                for name in self.stored(self.task.inputs)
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
