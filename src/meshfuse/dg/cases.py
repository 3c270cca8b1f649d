"""Problems with exact solutions, scaled to a mesh's bounding box, on which each is periodic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuse.dg.boundaries import Field
from meshfuse.dg.equations import Equation, Euler, Wave
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.mesh import Mesh

_STREAM = (0.5, 0.3, 0.2)
# The vortex turns at _SWIRL r (1 - r^2)^_SMOOTHNESS, where r is one at the box's side.
_SWIRL, _SMOOTHNESS = 2.0, 7


class Case(NamedTuple):
    equation: Equation
    exact: Field


def wave(mesh: Mesh | PeriodicBox) -> Case:
    """A plane wave with one period along each side, around a mean of two."""
    low, sides = mesh.bounds
    numbers = [2 * math.pi / side for side in sides]
    frequency = math.hypot(*numbers)

    def exact(points: Tensor, time: Tensor) -> Tensor:
        phases = [k * (x - start) for k, x, start in zip(numbers, points, low, strict=True)]
        height = torch.sin(sum(phases) - frequency * time)
        return torch.stack([2 + height, *(k / frequency * height for k in numbers)])

    return Case(Wave(), exact)


def vortex(mesh: Mesh | PeriodicBox) -> Case:
    """An isentropic vortex around the z axis, carried by a stream and at rest beyond its radius."""
    (low, sides), gas = mesh.bounds, Euler()
    radius = min(sides[:2]) / 2
    cooling = (gas.gamma - 1) / gas.gamma * _SWIRL**2 / (4 * _SMOOTHNESS + 2)

    def exact(points: Tensor, time: Tensor) -> Tensor:
        x, y = (
            ((points[axis] - low[axis] - _STREAM[axis] * time) % sides[axis] - sides[axis] / 2)
            / radius
            for axis in range(2)
        )
        inside = (1 - x * x - y * y).clamp(min=0)
        turn = _SWIRL * inside**_SMOOTHNESS
        temperature = 1 - cooling * inside ** (2 * _SMOOTHNESS + 1)
        velocity = [_STREAM[0] - turn * y, _STREAM[1] + turn * x, torch.full_like(x, _STREAM[2])]
        density = temperature ** (1 / (gas.gamma - 1))
        return gas.state(density, torch.stack(velocity[: len(points)]), density * temperature)

    return Case(gas, exact)


def freestream(mesh: Mesh | PeriodicBox) -> Case:
    gas = Euler()

    def exact(points: Tensor, time: Tensor) -> Tensor:
        one = torch.ones_like(points[0])
        return gas.state(one, torch.stack([part * one for part in _STREAM[: len(points)]]), one)

    return Case(gas, exact)


CASES = {"wave": wave, "vortex": vortex, "freestream": freestream}
