"""One of the cases from start to end, as the command runs it."""

import copy
import itertools
import math
import statistics
import time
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


class Run:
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
        self.name, self.case = case, CASES[case](mesh)
        far, thin_walls = FarField(self.case.exact), {}
        if isinstance(mesh, Mesh):
            mesh = _with_the_cases_periods(mesh)
            # Coincident faces need a condition by name, and the command has only this one.
            thin_walls = {n: far for n, own in mesh.named.items() if np.isin(own, mesh.seams).any()}
        equation = self.case.equation
        self.space = Discretisation(mesh, order, equation, thin_walls, default=far, world=world)
        self.solver, self.is_compiled = Solver(self.space, cfl=cfl, compile=compile), compile
        self.state = State(self.case.exact(self.space.points, self.space.points.new_zeros(())))
        self._first_mass = self._mass()
        self._volume = float(self.space.integral(torch.ones_like(self.space.points[0])))
        self._seconds: list[float] = []

    def _mass(self) -> float:
        return float(self.space.integral(self.state.values[0]))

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
        if "l2_error" not in earlier:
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
        error = self.space.error(self.state.values, self.case.exact, self.state.time)
        if not math.isfinite(error):
            raise SolutionError("the solution is too large for its error to be computed")
        return {
            **self._problem(),
            "volume": self._volume,
            "steps": self.state.step,
            "time": self.state.time,
            "l2_error": error,
            "mass_drift": abs(self._mass() / self._first_mass - 1),
            "compile_seconds": max(first - step, 0.0) if self.is_compiled else 0.0,
            "step_seconds": step,
        }
