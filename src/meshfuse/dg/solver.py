"""Stepping in time."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.errors import InputError, SolutionError, place
from meshfuse.distributed.world import first_problem

# Carpenter and Kennedy's Runge-Kutta scheme of order four in five stages and two registers:
# what is kept of the last increment, the share of the new one, and the stage's time.
STAGES = (
    (0.0, 1432997174477 / 9575080441755, 0.0),
    (-567301805773 / 1357537059087, 5161836677717 / 13612068292357, 1432997174477 / 9575080441755),
    (-2404267990393 / 2016746695238, 1720146321549 / 2090206949498, 2526269341429 / 6820363962896),
    (-3550918686646 / 2091501179385, 3134564353537 / 4481467310338, 2006345519317 / 3224310063776),
    (-1275806237668 / 842570457699, 2277821191437 / 14882151754819, 2802321613138 / 2924317926251),
)
STABLE_CFL = 1.0
DEFAULT_CFL = 0.7
_STEPS_BETWEEN_MARKS = 50
_LONGEST_TRIAL = 500  # steps
_SUSPECT_GROWTH = 4.0
_NOT_THE_STEP = (
    "shorter steps will not help: the solver captures no shocks, so look for a shock, a flow that "
    "the mesh does not resolve, a wall's corner, or a far field that is not physical; "
    "refine the mesh there, or lower the order"
)


class State(NamedTuple):
    values: Tensor  # [fields, elements, nodes], float64
    time: float = 0.0
    step: int = 0


def one_stage(
    space: Discretisation,
    values: Tensor,
    increment: Tensor,
    clock: Tensor,
    stage: Tensor,
    paces: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The numbers come as tensors, so that one graph serves every stage.

    With `paces` [elements, 1], each element's step is that many times as long as the clock's.
    """
    time, length = clock
    rate = space.rate(values, time + stage[2] * length)
    increment = stage[0] * increment + (length if paces is None else length * paces) * rate
    return values + stage[1] * increment, increment


class Solver:
    """A `cfl` up to one is stable; the limit lies near 1.3.

    With `local_steps`, each element takes the longest step that it can. That reaches a steady state
    much sooner, but the states on the way are no flow, and the time is that of the shortest steps.
    """

    def __init__(
        self,
        space: Discretisation,
        *,
        cfl: float = DEFAULT_CFL,
        compile: bool = True,
        local_steps: bool = False,
    ) -> None:
        if not 0 < cfl < math.inf:
            raise InputError(f"the CFL number must be positive, got {cfl!r}")
        self.space, self.cfl, self.local_steps = space, cfl, local_steps
        settings: Any = {"backend": "meshfuse", "dynamic": False, "disable": not compile}
        self._stage = torch.compile(one_stage, **settings)
        self._limits = torch.compile(self._element_limits, **settings)
        self._stages = [space.points.new_tensor(stage) for stage in STAGES]

    def _element_limits(self, values: Tensor) -> Tensor:
        """The time for a wave to cross each element's inradius; NaN where the state is unsound."""
        speeds = self.space.equation.speed(values) + 0 * values.sum(0)
        return self.space.inradii / speeds.amax(1)

    def _least(self, limits: Tensor) -> float:
        """Over all ranks. It is zero if the state is unsound on any of them."""
        least = float(limits.min()) if len(limits) else math.inf
        return float(self.space.world.min(limits.new_tensor(least if least > 0 else 0.0)))

    def _length(self, limit: float, cfl: float) -> float:
        return cfl * limit * 2 / (self.space.order + 1) ** 1.5

    def _error(self, state: State, fault: str, is_at: Tensor, remedy: str) -> SolutionError:
        """It names the first element that `is_at` marks. All ranks call, and get the same."""
        space, where = self.space, None
        if is_at.any():
            element = int(is_at.int().argmax())
            centre = place(space.points[:, element].mean(1).tolist())
            where = f"in element {space.elements[element]} at {centre}"
        return SolutionError(
            f"the solution is {fault} after step {state.step}, at time {state.time:.6g}, "
            f"{first_problem(space.world, where)}; {remedy}"
        )

    def _unsound(self, state: State, remedy: str) -> SolutionError:
        is_unsound = ~(self._limits(state.values) > 0)
        return self._error(state, "not finite or not physical", is_unsound, remedy)

    def time_step(self, state: State) -> float:
        """Raises `SolutionError` if the state is not finite or not physical."""
        if not (limit := self._least(self._limits(state.values))):
            raise self._unsound(state, "that is the state that the solver was given, so correct it")
        return self._length(limit, self.cfl)

    def residual(self, state: State, scales: Tensor) -> float:
        """How far a state is from steady, whatever the units and the size of the mesh.

        It is the root mean square, over all nodes and fields, of the change in the time in which a
        wave crosses the element's inradius. Each field counts in units of its `scales` [fields].
        """
        space, values = self.space, state.values.to(self.space.points).contiguous()
        # A first stage of length one has the rate as its increment, and is compiled already.
        clock, limits = values.new_tensor([state.time, 1.0]), self._limits(values)[:, None]
        paces = torch.ones_like(limits) if self.local_steps else None
        _, rate = self._stage(
            space, values, torch.zeros_like(values), clock, self._stages[0], paces
        )
        total = space.world.sum((rate * limits / scales.to(rate)[:, None, None]).square().sum())
        return math.sqrt(float(total) / (len(values) * space.domain.count * values.shape[2]))

    def _march(self, state: State, until: float, cfl: float) -> Iterator[tuple[State, bool]]:
        """The state after each step from a sound one, and whether it is sound too."""
        limits, increment = self._limits(state.values), torch.zeros_like(state.values)
        limit = self._least(limits)
        while limit and state.time < until:
            longest = self._length(limit, cfl)
            length, values = min(longest, until - state.time), state.values
            clock = values.new_tensor([state.time, length])
            paces = limits[:, None] / limit if self.local_steps else None
            for stage in self._stages:
                values, increment = self._stage(self.space, values, increment, clock, stage, paces)
            time = until if length < longest else state.time + length
            state, limits = State(values, time, state.step + 1), self._limits(values)
            limit = self._least(limits)
            yield state, limit > 0

    def _trial(self, start: State, until: float) -> State | None:
        """Where steps of a stable length lead from `start`; None if they break down."""
        end, march = start, self._march(start, until, DEFAULT_CFL)
        for state, is_sound in itertools.islice(march, _LONGEST_TRIAL):
            if not is_sound:
                return None
            end = state
        return end

    def _largest(self, state: State) -> float:
        """The greatest magnitude of a value, over all ranks."""
        own = state.values.abs().max() if state.values.numel() else state.values.new_zeros(())
        return -float(self.space.world.min(-own))

    def _long_steps(self, start: State, until: float) -> Iterator[State]:
        """Steps that may be unstable. They are blamed only where stable ones do better.

        A linear equation has no unphysical states, and would take hundreds of unstable steps to
        overflow. So its growth is also compared with that of stable steps.
        """
        blame = f"the CFL number {self.cfl:g} is too large: use at most {STABLE_CFL:g}"
        marks, trusted = deque([start], maxlen=2), self._largest(start)  # trials start at the older
        for state, is_sound in self._march(start, until, self.cfl):
            if not is_sound:
                beyond = state.time + 0.5 * (state.time - marks[0].time)
                raise self._unsound(
                    state, blame if self._trial(marks[0], beyond) else _NOT_THE_STEP
                )
            size = self._largest(state) if self.space.equation.is_linear else 0.0
            if size > _SUSPECT_GROWTH * trusted:
                stable = self._trial(marks[0], state.time)
                if stable and size > 2 * max(trusted, self._largest(stable)):
                    is_largest = state.values.abs().amax((0, 2)) == size
                    raise self._error(state, "growing without bound", is_largest, blame)
                trusted = size
            if state.step - marks[-1].step >= _STEPS_BETWEEN_MARKS:
                marks.append(state)
            yield state

    def steps(self, state: State, until: float = math.inf) -> Iterator[State]:
        """Yield the state after each step, checked. The last ends exactly at `until`."""
        space = self.space
        shape = (len(space.equation.names(space.mesh.dim)), *space.points.shape[1:])
        if state.values.shape != shape:
            raise InputError(f"the state must have shape {shape}, got {tuple(state.values.shape)}")
        state = state._replace(values=state.values.to(space.points).contiguous())
        self.time_step(state)
        if self.cfl > STABLE_CFL:
            yield from self._long_steps(state, until)
            return
        march = self._march(state, until, self.cfl)
        for state, is_sound in march:
            if not is_sound:
                raise self._unsound(state, _NOT_THE_STEP)
            yield state
