"""One variable of a forecast beside its truth: finding it in both, and scoring it."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from meshfuse.arrays import Doubles, Integers, Singles
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.inputs import Inputs
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.data.timing import valid_times
from meshfuse.graphcast.data.units import are_equal
from meshfuse.graphcast.data.variable import Variable, find_pieces
from meshfuse.graphcast.errors import InputError, InputWarning, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import COMPUTED, PRECIPITATION, STATIC, SURFACE, UPPER_AIR
from meshfuse.graphcast.verification.climatology import Climatology
from meshfuse.graphcast.verification.reuse import Reused
from meshfuse.graphcast.verification.scores import Totals


def note(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=2)


def predicted_variables(forecast: Inputs) -> list[str]:
    """By the model's names. Any other field that has dates and a grid keeps its own name."""
    names = {name for name in (*SURFACE, *UPPER_AIR) if find_pieces(name, forecast.sources)}
    known = {*COMPUTED, *conventions.ALIASES}.union(STATIC, *conventions.ALIASES.values())
    for _, dataset in forecast.sources:
        for key, array in dataset.data_vars.items():
            axes = (conventions.LATITUDE, conventions.LONGITUDE)
            is_field = all(conventions.find_coordinate(array, axis) is not None for axis in axes)
            if is_field and valid_times(array) is not None and str(key).lower() not in known:
                names.add(str(key))
    rain = find_pieces(PRECIPITATION, forecast.sources)
    if others := [p.what for p in rain if p.name.lower() not in conventions.SIX_HOUR_TOTALS]:
        note(f"{others[0]} is not scored; if it is the total of 6 h, name it {PRECIPITATION}")
        names.remove(PRECIPITATION)
    return sorted(names)


def levels_of(name: str, inputs: Inputs) -> list[int]:
    """Those that are whole hPa, as a model's are."""
    levels = {level for piece in find_pieces(name, inputs.sources) for level in piece.levels}
    return sorted({round(level) for level in levels if abs(level - round(level)) < 1e-3})


class Scores(NamedTuple):
    """Of one variable."""

    keys: list[str]  # for each level, such as temperature@500
    units: str
    counts: Integers  # [leads]: how many forecasts were scored
    values: dict[str, Doubles]  # by the score's name, [levels, leads]


class _Fields(NamedTuple):
    """Of one start, member and lead."""

    lead: pd.Timedelta
    forecast: Singles
    persistence: Singles | None  # the truth at the start
    truth: Singles
    normal: Singles | None


class Comparison:
    """Making it checks all but the values. Each member of an ensemble counts as a forecast."""

    def __init__(
        self,
        name: str,
        levels: list[int],
        forecast: Inputs,
        truth: Inputs,
        climatology: Inputs | None,
        **options: Any,
    ) -> None:
        """`options` are those of `Data`."""
        self.name, self.levels = name, levels
        task = Task(inputs=(name,), targets=(name,), forcings=(), levels=tuple(levels))
        self.forecast = Data(forecast, task, **options)
        self.truth = Data(truth, task, skip_padding=True, **options)
        self.grid = self.forecast.domain.grid
        self.units = self.forecast.variable(name, 0)[0].units
        self._require_alike(self.truth.variable(name, 0)[0], self.truth.domain.grid)
        members = range(self.forecast.members)
        self._true_members = [self._true_member(member) for member in members]
        self._cases = pd.concat(map(self._cases_of, members))
        self.leads = pd.TimedeltaIndex(self._cases["lead"].unique())
        self.unverified = pd.DatetimeIndex(self._cases["time"][~self._cases["is_known"]])
        self._cases = self._cases[self._cases["is_known"]].sort_values(["member", "start", "lead"])
        self.size = len(self._cases)
        self.climatology = Climatology.find(name, climatology, levels) if climatology else None
        if self.climatology:
            grid = self.climatology.piece.grid
            if options.get("resolution") and grid and len(grid.lon) >= len(self.grid.lon):
                grid = self.grid  # to which it is interpolated
            self._require_alike(self.climatology.variable, grid)
            self.climatology.require_times(pd.DatetimeIndex(self._cases["time"]))

    def _require_alike(self, other: Variable, grid: Grid | None) -> None:
        ours, theirs = self.forecast.variable(self.name, 0)[0].pieces[0].what, other.pieces[0].what
        if grid is None or not grid.matches(self.grid):
            raise InputError(
                f"{ours} and {theirs} are on different grids, {self.grid} and {grid}; give "
                "--resolution, to interpolate both to the coarser"
            )
        if self.units and other.units and not are_equal(self.units, other.units):
            raise InputError(
                f"{ours} is in {self.units!r}, and {theirs} in {other.units!r}; convert them to "
                "the same units"
            )

    def _true_member(self, member: int) -> int:
        """An ensemble of analyses verifies each member against that of the same number."""
        if self.truth.members == 1:
            return 0
        numbers: list[Hashable] = [self.truth.member_number(m) for m in range(self.truth.members)]
        number = self.forecast.member_number(member)
        if numbers.count(number) != 1:
            raise InputError(
                f"the truth in {self.truth.inputs} has the members {listed(numbers)}, and none is "
                "known to be the forecast's; give a truth of one member"
            )
        return numbers.index(number)

    def _cases_of(self, member: int) -> pd.DataFrame:
        """A row for each start and lead that the member has at all levels."""
        variable, label = self.forecast.variable(self.name, member)
        records = np.concatenate(
            [np.unique(r[["time", "lead"]]) for r in variable.records(label).values()]
        )
        found, counts = np.unique(records, return_counts=True)
        if (lacking := found[counts < len(variable.levels)]).size:
            raise InputError(
                f"{variable.origin(label, None)} lacks some levels at "
                f"{pd.Timestamp(lacking['time'][0])}; add them, or leave that file out"
            )
        cases = pd.DataFrame({"time": found["time"], "lead": found["lead"], "member": member})
        known = self.truth.times([self.name], self._true_members[member])
        if len(unknown := cases["time"][~cases["time"].isin(known)]) == len(cases) > 0:
            cause = self.truth.why_lacking([self.name], unknown.iloc[0], self._true_members[member])
            if cause:
                note(cause)
        starts = cases["time"] - cases["lead"]
        return cases.assign(
            start=starts, is_known=cases["time"].isin(known), can_persist=starts.isin(known)
        )

    def _read_truth(self, key: tuple[pd.Timestamp, int]) -> Singles:
        time, member = key
        return self.truth.frame(time, [self.name], member)[self.name][0].numpy()

    def _require_filled(self, normal: Singles, truth: Singles, time: pd.Timestamp) -> None:
        assert self.climatology is not None
        if holes := int((~np.isfinite(normal) & np.isfinite(truth)).sum()):
            raise InputError(
                f"{self.climatology.piece.what} has {holes:,} NaN or infinite values for {time}; "
                "fill them"
            )

    def _fields(self) -> Iterator[_Fields]:
        """In the order of the starts, so that an analysis need not be kept for long."""
        groups = self._cases.groupby(["start", "member"])
        can_persist = groups["can_persist"].all()
        uses = [*zip(self._cases["time"], self._cases["member"], strict=True)]
        uses += can_persist.index[can_persist].tolist()
        truth_at = Reused(self._read_truth, ((t, self._true_members[m]) for t, m in uses))
        normal_at = None
        if self.climatology:
            normal_at = Reused(partial(self.climatology.read, self.grid), self._cases["time"])
        for (start, member), cases in groups:
            variable, label = self.forecast.variable(self.name, member)
            true_member = self._true_members[member]
            initial = truth_at((start, true_member)) if can_persist[start, member] else None
            for time, lead in zip(cases["time"], cases["lead"], strict=True):
                values = variable.read_forecast(self.grid, label, time, lead)
                variable.require_finite(values, label, time)
                truth, normal = truth_at((time, true_member)), None
                if normal_at is not None:
                    self._require_filled(normal := normal_at(time), truth, time)
                yield _Fields(lead, values, initial, truth, normal)

    def score(self, leads: pd.TimedeltaIndex, on_field: Callable[[], None]) -> Scores:
        keys = [f"{self.name}@{level}" for level in self.levels] or [self.name]
        model, persistence = (Totals(self.grid, len(keys), len(leads)) for _ in range(2))
        for lead, values, initial, truth, normal in self._fields():
            model.add(leads.get_loc(lead), values, truth, normal)
            if initial is not None:
                persistence.add(leads.get_loc(lead), initial, truth, normal)
            on_field()
        # Persistence is given only where it is of the same cases, since it is there to compare.
        baseline = {f"persistence_{n}": v for n, v in persistence.scores(model.counts).items()}
        scores = model.scores(model.counts) | baseline
        wanted = {n: v for n, v in scores.items() if self.climatology or not n.endswith("acc")}
        return Scores(keys, self.units, model.counts, wanted)
