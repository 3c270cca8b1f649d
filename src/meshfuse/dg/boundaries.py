"""Boundary conditions: each gives the state outside a face."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfuse.dg.equations import Equation, Euler, dot, reflected
from meshfuse.dg.errors import InputError

# The state [fields, ...] at points [dim, ...], at a time that is a tensor without axes.
# It may also be one state [fields] for all the points.
Field = Callable[[Tensor, Tensor], Tensor]


def evaluate(field: Field, points: Tensor, time: Tensor, fields: int) -> Tensor:
    """The field's state at every point, [fields, ...].

    Broadcasting would spread a constant state along the last axis, which is that of the nodes.
    """
    state = torch.as_tensor(field(points, time), dtype=points.dtype, device=points.device)
    shape = (fields, *points.shape[1:])
    if state.shape == shape:
        return state
    if state.shape[:1] == (fields,):
        if state.numel() == fields:
            return state.reshape(fields, *[1] * (points.ndim - 1)).expand(shape)
        if state.ndim == points.ndim and all(
            size in (1, full) for size, full in zip(state.shape, shape, strict=True)
        ):
            return state.expand(shape)
    raise InputError(
        f"a state at points of shape {list(points.shape)} must have the shape {list(shape)}, or "
        f"[{fields}] if it is constant; got {list(state.shape)}"
    )


@dataclass(frozen=True)
class Wall:
    """Nothing passes, and the flow slips along it."""

    def outside(
        self, equation: Equation, inside: Tensor, normals: Tensor, points: Tensor, time: Tensor
    ) -> Tensor:
        return reflected(inside, normals)


@dataclass(frozen=True)
class FarField:
    """`state(points, time)` lies outside, and the flux lets in what travels inward."""

    state: Field

    def outside(
        self, equation: Equation, inside: Tensor, normals: Tensor, points: Tensor, time: Tensor
    ) -> Tensor:
        return evaluate(self.state, points, time, len(inside))


@dataclass(frozen=True)
class Outlet:
    """A gas leaves against a static `pressure`, which a supersonic outflow ignores."""

    pressure: float

    def __post_init__(self) -> None:
        if not 0 < self.pressure < math.inf:
            raise InputError(f"an outlet's pressure must be positive, got {self.pressure!r}")

    def outside(
        self, equation: Equation, inside: Tensor, normals: Tensor, points: Tensor, time: Tensor
    ) -> Tensor:
        """The entropy, the flow along the face and the outgoing Riemann invariant are inside's."""
        assert isinstance(equation, Euler)  # the discretisation has checked that
        gamma, own = equation.gamma, equation.pressure(inside)
        sound = torch.sqrt(gamma * own / inside[0])
        pressure = torch.where(dot(inside, normals) < sound * inside[0], self.pressure, own)
        density = inside[0] * (pressure / own) ** (1 / gamma)
        gain = 2 / (gamma - 1) * (sound - torch.sqrt(gamma * pressure / density))
        return equation.state(density, inside[1:-1] / inside[0] + gain * normals, pressure)


@dataclass(frozen=True)
class Periodic:
    """Joined to the boundary `other`, which is its translation or its partner in the mesh.

    Name only one of the two.
    """

    other: str


Condition = Wall | FarField | Outlet | Periodic
