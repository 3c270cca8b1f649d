"""Stepping in time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.errors import InputError, SolutionError, place

# Carpenter and Kennedy's Runge-Kutta scheme of order four in five stages and two registers:
# what is kept of the last increment, the share of the new one, and the stage's time.
STAGES = (
    (0.0, 1432997174477 / 9575080441755, 0.0),
    (-567301805773 / 1357537059087, 5161836677717 / 13612068292357, 1432997174477 / 9575080441755),
    (-2404267990393 / 2016746695238, 1720146321549 / 2090206949498, 2526269341429 / 6820363962896),
    (-3550918686646 / 2091501179385, 3134564353537 / 4481467310338, 2006345519317 / 3224310063776),
    (-1275806237668 / 842570457699, 2277821191437 / 14882151754819, 2802321613138 / 2924317926251),
)


class State(NamedTuple):
    values: Tensor  # [fields, elements, nodes], float64
    time: float = 0.0
    step: int = 0


def one_stage(
    space: Discretisation, values: Tensor, increment: Tensor, clock: Tensor, stage: Tensor
) -> tuple[Tensor, Tensor]:
    """The numbers come as tensors, so that one graph serves every stage."""
    time, length = clock
    increment = stage[0] * increment + length * space.rate(values, time + stage[2] * length)
    return values + stage[1] * increment, increment


class Solver:
    """A `cfl` up to one is stable; the limit lies near 1.3."""

    def __init__(self, space: Discretisation, *, cfl: float = 0.7, compile: bool = True) -> None:
        if not 0 < cfl < math.inf:
            raise InputError(f"the CFL number must be positive, got {cfl!r}")
        self.space, self.cfl = space, cfl
        settings: Any = {"backend": "meshfuse", "dynamic": False, "disable": not compile}
        self._stage = torch.compile(one_stage, **settings)
        self._limits = torch.compile(self._element_limits, **settings)
        self._stages = [space.points.new_tensor(stage) for stage in STAGES]

    def _element_limits(self, values: Tensor) -> Tensor:
        """The time for a wave to cross each element's inradius; NaN where the state is unsound."""
        speeds = self.space.equation.speed(values) + 0 * values.sum(0)
        return self.space.inradii / speeds.amax(1)

    def time_step(self, state: State) -> float:
        """Raises `SolutionError` if the state is not finite or not physical."""
        limits = self._limits(state.values)
        if not (least := float(limits.min()) if len(limits) else math.inf) > 0:
            element = int((limits > 0).int().argmin())
            where = place(self.space.points[:, element].mean(1).tolist())
            raise SolutionError(
                f"the solution is not finite or not physical after step {state.step}, at time "
                f"{state.time:.6g}, in element {self.space.elements[element]} at {where}; "
                "try a smaller CFL number"
            )
        least = float(self.space.world.min(limits.new_tensor(least)))
        return self.cfl * least * 2 / (self.space.order + 1) ** 1.5

    def steps(self, state: State, until: float = math.inf) -> Iterator[State]:
        """Yield the state after each step, checked. The last ends exactly at `until`."""
        space = self.space
        shape = (len(space.equation.names(space.mesh.dim)), *space.points.shape[1:])
        if state.values.shape != shape:
            raise InputError(f"the state must have shape {shape}, got {tuple(state.values.shape)}")
        state = state._replace(values=state.values.to(space.points).contiguous())
        limit, increment = self.time_step(state), torch.zeros_like(state.values)
        while state.time < until:
            length, values = min(limit, until - state.time), state.values
            clock = values.new_tensor([state.time, length])
            for stage in self._stages:
                values, increment = self._stage(space, values, increment, clock, stage)
            time = until if length < limit else state.time + length
            limit = self.time_step(state := State(values, time, state.step + 1))
            yield state
