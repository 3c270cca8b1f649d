"""A run from start to end, as the command makes it, and that of a case with an exact solution."""

import copy
import itertools
import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meshfuse.arrays import Integers
from meshfuse.dg.boundaries import FarField
from meshfuse.dg.cases import CASES
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.errors import SolutionError
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.solver import Solver, State
from meshfuse.dg.storage import read_restart
from meshfuse.distributed.world import World
from meshfuse.outputs import read_json_object

SUMMARY_VERSION = 1


def _with_the_cases_periods(mesh: Mesh) -> Mesh:
    """The mesh with only those periodic sides that lie a bounding box apart.

    The exact solutions repeat over that distance, and would be no solutions across other sides.
    """
    sides, mesh = np.array(mesh.bounds[1]), copy.copy(mesh)

    def is_period(pairs: Integers) -> bool:
        shifts = (mesh.vertices[pairs[:, 0]] - mesh.vertices[pairs[:, 1]]) / sides
        return np.allclose(shifts, shifts[:1].round(), rtol=0, atol=1e-9)

    mesh.periodic = list(filter(is_period, mesh.periodic))
    return mesh


class BaseRun(ABC):
    """Steps that are timed, and a summary. `name` labels the problem in its files."""

    def __init__(self, name: str, solver: Solver, state: State, *, is_compiled: bool) -> None:
        self.name, self.solver, self.space, self.state = name, solver, solver.space, state
        self.is_compiled = is_compiled
        self._volume = float(self.space.integral(torch.ones_like(self.space.points[0])))
        self._seconds: list[float] = []
        self._seconds_before = 0.0  # of work ahead of the first step that compiles its graphs

    @abstractmethod
    def _figures(self) -> dict[str, Any]:
        """The results that this kind of run adds to the summary."""

    @abstractmethod
    def describe(self, figures: dict[str, Any]) -> str:
        """Those results of a summary, in words."""

    def resume(self, path: Path) -> None:
        self.state = read_restart(path, self.space, label=self.name)

    def advance(self, until: float | None, steps: int | None) -> Iterator[State]:
        """To that time, or to that number of steps since time zero."""
        states = self.solver.steps(self.state, math.inf if until is None else until)
        start = time.perf_counter()
        for state in itertools.islice(
            states, None if steps is None else max(steps - self.state.step, 0)
        ):
            self._seconds.append(time.perf_counter() - start)
            self.state = state
            yield state
            start = time.perf_counter()

    def progress(self, until: float | None, steps: int | None) -> tuple[float, str]:
        """The share of the run that is done, and a few words on where it is."""
        state = self.state
        share = max(state.step / steps if steps else 0.0, state.time / until if until else 0.0)
        return share, f"step {state.step}, time {state.time:.4g}"

    def _problem(self) -> dict[str, Any]:
        count = self.space.domain.count
        return {
            "version": SUMMARY_VERSION,
            "case": self.name,
            "order": self.space.order,
            "elements": count,
            "nodes": count * self.space.points.shape[2],
        }

    def other_summary(self, path: Path) -> str | None:
        """What the file is, unless it is a summary of this problem."""
        earlier = read_json_object(path)
        if not earlier.keys() & {"l2_error", "residual"}:
            return "it is no summary of `dg run`"
        volume = earlier.get("volume")
        is_same = isinstance(volume, float) and math.isclose(volume, self._volume)
        if is_same and all(earlier.get(key) == value for key, value in self._problem().items()):
            return None
        return "it is the summary of another problem"

    def summary(self) -> dict[str, Any]:
        """The first step includes compiling, so a run of one step cannot tell the two apart."""
        first, later = sum(self._seconds[:1]), self._seconds[1:]
        step = statistics.median(later) if later else 0.0 if self.is_compiled else first
        return {
            **self._problem(),
            "volume": self._volume,
            "steps": self.state.step,
            "time": self.state.time,
            **self._figures(),
            "compile_seconds": max(self._seconds_before + first - step, 0.0)
            if self.is_compiled
            else 0.0,
            "step_seconds": step,
        }


class Run(BaseRun):
    """The exact solution is the far field of every boundary that is not periodic."""

    def __init__(
        self,
        case: str,
        mesh: Mesh | PeriodicBox,
        order: int,
        world: World,
        *,
        cfl: float,
        compile: bool,
    ) -> None:
        self.case = CASES[case](mesh)
        far, thin_walls = FarField(self.case.exact), {}
        if isinstance(mesh, Mesh):
            mesh = _with_the_cases_periods(mesh)
            # Coincident faces need a condition by name, and the command has only this one.
            thin_walls = {n: far for n, own in mesh.named.items() if np.isin(own, mesh.seams).any()}
        equation = self.case.equation
        space = Discretisation(mesh, order, equation, thin_walls, default=far, world=world)
        state = State(self.case.exact(space.points, space.points.new_zeros(())))
        super().__init__(case, Solver(space, cfl=cfl, compile=compile), state, is_compiled=compile)
        self._first_mass = self._mass()

    def _mass(self) -> float:
        return float(self.space.integral(self.state.values[0]))

    def _figures(self) -> dict[str, Any]:
        error = self.space.error(self.state.values, self.case.exact, self.state.time)
        if not math.isfinite(error):
            raise SolutionError("the solution is too large for its error to be computed")
        return {"l2_error": error, "mass_drift": abs(self._mass() / self._first_mass - 1)}

    def describe(self, figures: dict[str, Any]) -> str:
        text = "L2 error {l2_error:.3e}, mass drift {mass_drift:.1e}.".format(**figures)
        if isinstance(self.space.mesh, Mesh):
            text += (
                "\nNo boundary was a wall: --case lets its exact solution pass through them all. "
                "For the flow round a body, write a case file."
            )
        return text
