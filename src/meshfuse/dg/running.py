"""One of the cases from start to end, as the command runs it."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from meshfuse.dg.boundaries import FarField
from meshfuse.dg.cases import CASES
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.errors import SolutionError
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.solver import Solver, State
from meshfuse.dg.storage import read_restart, write_restart, write_vtu
from meshfuse.distributed.world import World

SUMMARY_VERSION = 1


class Run:
    """On a mesh that has a boundary, the exact solution is the far field all round."""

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
        self.space = Discretisation(
            mesh, order, self.case.equation, default=FarField(self.case.exact), world=world
        )
        self.solver, self.is_compiled = Solver(self.space, cfl=cfl, compile=compile), compile
        self.state = State(self.case.exact(self.space.points, self.space.points.new_zeros(())))
        self._first_mass = self._mass()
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

    def save(self, folder: Path) -> None:
        write_restart(folder / "restart.npz", self.space, self.state, label=self.name)
        write_vtu(folder / f"solution-{self.state.step:06}.vtu", self.space, self.state)

    def summary(self) -> dict[str, Any]:
        """The first step includes compiling, so a run of one step cannot tell the two apart."""
        first, later = sum(self._seconds[:1]), self._seconds[1:]
        step = statistics.median(later) if later else 0.0 if self.is_compiled else first
        error = self.space.error(self.state.values, self.case.exact, self.state.time)
        if not math.isfinite(error):
            raise SolutionError("the solution has grown without bound; try a smaller CFL number")
        return {
            "version": SUMMARY_VERSION,
            "case": self.name,
            "order": self.space.order,
            "elements": self.space.domain.count,
            "nodes": self.space.domain.count * self.space.points.shape[2],
            "volume": float(self.space.integral(torch.ones_like(self.space.points[0]))),
            "steps": self.state.step,
            "time": self.state.time,
            "l2_error": error,
            "mass_drift": abs(self._mass() / self._first_mass - 1),
            "compile_seconds": max(first - step, 0.0) if self.is_compiled else 0.0,
            "step_seconds": step,
        }
