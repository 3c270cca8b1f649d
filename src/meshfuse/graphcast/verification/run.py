"""Scoring a forecast's files against the truth's, to a JSON file and a plot."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd

from meshfuse.files import PathLike, write_atomically
from meshfuse.graphcast.data.batches import is_our_output
from meshfuse.graphcast.data.inputs import Inputs
from meshfuse.graphcast.data.locations import local_paths
from meshfuse.graphcast.data.variable import find_pieces
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.plot import check_plot
from meshfuse.graphcast.verification.comparison import (
    Comparison,
    levels_of,
    note,
    predicted_variables,
)
from meshfuse.graphcast.verification.report import Report, as_report, save_curves
from meshfuse.outputs import check_distinct, check_output, figure_objection, read_json_object, stamp


class Verification:
    """Making it opens and checks the files; `run` reads them, one variable at a time."""

    def __init__(
        self,
        forecast: Sequence[PathLike],
        truth: Sequence[PathLike],
        climatology: PathLike | None = None,
        *,
        resolution: float | None = None,
        precipitation_window: str | None = None,
        json_path: Path | None = None,
        plot: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        self.json_path, self.plot = json_path, plot
        names = (sorted(map(os.path.realpath, given)) for given in (forecast, truth))
        self._stamp = stamp("graphcast verify", *names)
        self._check_outputs(
            local_paths([*forecast, *truth, *filter(None, [climatology])]), overwrite
        )
        self._forecast, self._truth = Inputs(forecast), Inputs(truth)
        if ours := [name for name, dataset in self._truth.sources if is_our_output(dataset)]:
            note(f"the truth {ours[0]} is itself a forecast")
        normals = Inputs(climatology) if climatology else None
        options: Any = {"resolution": resolution, "precipitation_window": precipitation_window}
        self.comparisons = [
            Comparison(name, levels, self._forecast, self._truth, normals, **options)
            for name, levels in self._shared_fields()
        ]
        if not self.comparisons:
            raise InputError(
                f"the truth in {self._truth} has no variable and level of the forecast in "
                f"{self._forecast}; give the analyses of what was forecast"
            )
        self.leads = reduce(pd.Index.union, (each.leads for each in self.comparisons)).sort_values()
        self.size = sum(each.size for each in self.comparisons)  # how often `run` calls back
        self._check_times()
        if normals and (bare := [each.name for each in self.comparisons if not each.climatology]):
            lack = f"the climatology in {normals} lacks {listed(bare)}"
            if len(bare) == len(self.comparisons):
                raise InputError(f"{lack}; give one of the forecast's variables")
            note(f"{lack}, so there is no anomaly correlation for that")

    def _check_outputs(self, inputs: list[Path], overwrite: bool) -> None:
        def objection(path: Path) -> str | None:
            is_ours = read_json_object(path).get("source") == self._stamp
            return None if is_ours else "it holds no scores of the same forecast and truth"

        check_distinct(self.json_path, self.plot)
        if self.json_path:
            check_output(self.json_path, objection, inputs=inputs, overwrite=overwrite)
        if self.plot:
            check_plot(self.plot)
            check_output(
                self.plot, figure_objection(self._stamp), inputs=inputs, overwrite=overwrite
            )

    def _shared_fields(self) -> Iterator[tuple[str, list[int]]]:
        """Each variable that the forecast and the truth both have, with the levels of both."""
        lacking = []
        for name in predicted_variables(self._forecast):
            ours, theirs = (levels_of(name, inputs) for inputs in (self._forecast, self._truth))
            shared = [level for level in ours if level in theirs]
            if not find_pieces(name, self._truth.sources) or ((ours or theirs) and not shared):
                lacking.append(name)
                continue
            lacking += [f"{name}@{level}" for level in ours if level not in shared]
            yield name, shared
        if lacking:
            note(f"not scored, since the truth lacks them: {listed(lacking)}")

    def _check_times(self) -> None:
        if not self.leads.any():
            raise InputError(
                f"the forecast in {self._forecast} has no lead times; give --forecast the output "
                "of `meshfuse graphcast forecast`, and --truth the analyses"
            )
        missing = reduce(pd.Index.union, (each.unverified.unique() for each in self.comparisons))
        lack = (
            f"the truth in {self._truth} lacks the valid times {listed(missing.sort_values(), 3)}"
        )
        if not self.size:
            raise InputError(f"{lack}, which are all; give the analyses of those times")
        if len(missing):
            names = [each.name for each in self.comparisons if len(each.unverified)]
            note(f"{lack} of {listed(names, 3)}, so some leads are scored on fewer starts or none")

    def run(self, on_field: Callable[[], None] = lambda: None) -> Report:
        scores = [each.score(self.leads, on_field) for each in self.comparisons]
        report = as_report(scores, self.leads, self._stamp)
        if self.json_path:
            write_atomically(self.json_path, json.dumps(report, indent=1) + "\n")
        if self.plot:
            save_curves(self.plot, report)
        return report
