"""The flow of a case file from start to end, as the command runs it."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshfuse.dg.casefile import CaseFile
from meshfuse.dg.conditions import conditions_of, uniform
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.equations import Euler
from meshfuse.dg.errors import InputError, SolutionError, place
from meshfuse.dg.gmsh import read_gmsh
from meshfuse.dg.probes import Probes
from meshfuse.dg.running import BaseRun
from meshfuse.dg.solver import Solver, State
from meshfuse.dg.storage import read_initial
from meshfuse.distributed.world import World


class Flow(BaseRun):
    """The flow of the `case` that was read from `path`. It starts as the stream.

    `record` is given each row of the history.
    """

    def __init__(self, path: Path, case: CaseFile, world: World, *, compile: bool) -> None:
        self.case, self._gas = case, Euler(case.gas.gamma)
        if not case.mesh.is_file():
            raise InputError(
                f"in {str(path)!r}: the mesh {str(case.mesh)!r} is no file; "
                "a path there is relative to the case file"
            )
        mesh = read_gmsh(case.mesh)
        try:
            conditions = conditions_of(case, mesh, world.device)
            space = Discretisation(mesh, case.order, self._gas, conditions, world=world)
            self._probes = Probes(space, case.probes)
        except InputError as error:
            raise InputError(f"in {str(path)!r}: {error}") from None
        stream = uniform(case.stream, self._gas, space.device).state
        values = stream[:, None, None].repeat(1, *space.points.shape[1:])
        solver = Solver(space, cfl=case.cfl, compile=compile, local_steps=bool(case.local_steps))
        super().__init__(case.label, solver, State(values), is_compiled=compile)
        self.record: Callable[[dict[str, Any]], None] = lambda row: None
        self._row: dict[str, Any] = {}  # the latest
        self._walls = [name for name, own in case.boundaries.items() if own.type == "wall"]
        self._is_straight = mesh.curves is None
        density, stiffness = case.stream.density, case.gas.gamma * case.stream.pressure
        impedance = math.sqrt(density * stiffness)  # the density times the speed of sound
        self._scales = stream.new_tensor([density, *[impedance] * mesh.dim, stiffness])

    def start_from(self, path: Path) -> None:
        self.state = read_initial(path, self.space)

    def _sample(self) -> None:
        """Record the row of the present state."""
        state, axes = self.state, "xyz"[: self.space.mesh.dim]
        residual = self.solver.residual(state, self._scales)
        row: dict[str, Any] = {"step": state.step, "time": state.time, "residual": residual}
        for wall in self._walls:
            force = self.space.force(state.values, wall, self.case.stream.pressure).tolist()
            row |= {f"{wall}.force_{axis}": part for axis, part in zip(axes, force, strict=True)}
        for name, own in zip(self._probes.names, self._probes(state.values).T.cpu(), strict=True):
            figures = {
                "density": own[0],
                **{f"velocity_{axis}": own[at] / own[0] for at, axis in enumerate(axes, 1)},
                "pressure": self._gas.pressure(own),
                "mach": self._gas.mach(own),
            }
            row |= {f"{name}.{figure}": float(value) for figure, value in figures.items()}
        self._row = row
        self.record(row)

    @property
    def _is_steady(self) -> bool:
        goal = self.case.residual
        return goal is not None and self._row.get("residual", math.inf) <= goal

    def _diagnosis(self) -> str:
        """What the last sound state and the mesh suggest about a breakdown."""
        machs = self._gas.mach(self.state.values)
        own = machs.max() if machs.numel() else machs.new_zeros(())
        text = f"One step before, the greatest Mach number was {-self.space.world.min(-own):.3g}."
        if self._walls and self._is_straight:
            text += (
                " The mesh is straight: if a wall is round, set `Mesh.ElementOrder = 3` in Gmsh."
            )
        return text

    def advance(self, until: float | None, steps: int | None) -> Iterator[State]:
        """It also ends at a steady state. That is looked for only at every `history_every`-th step,
        so a resumed run ends where an unbroken one does."""
        every, start = self.case.history_every, time.perf_counter()
        self.solver.time_step(self.state)  # which refuses an unsound state before it is sampled
        if self.state.step % every == 0:
            self._sample()
        self._seconds_before = time.perf_counter() - start
        states = super().advance(until, steps)
        try:
            while not self._is_steady and (state := next(states, None)):
                if state.step % every == 0:
                    self._sample()
                yield state
        except SolutionError as error:
            raise SolutionError(f"{error}. {self._diagnosis()}") from None
        if self._row.get("step") != self.state.step:
            self._sample()
        if self.case.residual is not None and not self._is_steady:
            warnings.warn(
                f"the flow is not steady: its residual is {self._row['residual']:.2e}, not "
                f"{self.case.residual:g}; allow more steps or time, and go on with --restart",
                stacklevel=1,
            )

    def progress(self, until: float | None, steps: int | None) -> tuple[float, str]:
        """Towards a residual, it is the share of the digits that have been gained."""
        share, status = super().progress(until, steps)
        if not self._row:
            return share, status
        residual, goal = self._row["residual"], self.case.residual
        if goal is not None and goal < 1:
            share = max(share, math.log(max(residual, goal)) / math.log(goal))
        return share, f"{status}, residual {residual:.1e}"

    def _figures(self) -> dict[str, Any]:
        axes = "xyz"[: self.space.mesh.dim]
        return {
            "residual": self._row["residual"],
            "steady": self._is_steady,
            "forces": {w: [self._row[f"{w}.force_{axis}"] for axis in axes] for w in self._walls},
        }

    def describe(self, figures: dict[str, Any]) -> str:
        lines = [f"{'steady, with ' * figures['steady']}residual {figures['residual']:.2e}."]
        for wall, force in figures["forces"].items():
            lines.append(f"The force on {wall!r} is {place(force)}.")
        return "\n".join(lines)
