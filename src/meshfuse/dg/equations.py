"""Conservation laws. A state is [fields, ...], and a normal [dim, ...] of any length."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from meshfuse.dg.errors import InputError


class Equation(Protocol):
    def names(self, dim: int) -> list[str]:
        """Of the fields. Fields 1 to dim are a vector, which a wall reflects."""

    def flux(self, state: Tensor, normal: Tensor) -> Tensor: ...

    def speed(self, state: Tensor, normal: Tensor | None) -> Tensor:
        """Of the fastest wave along a unit normal, or in any direction."""


def dot(state: Tensor, normal: Tensor) -> Tensor:
    """Of a state's vector."""
    total = state[1] * normal[0]
    for axis in range(1, len(normal)):
        total = total + state[1 + axis] * normal[axis]
    return total


@dataclass(frozen=True)
class Wave:
    """u_t + c div v = 0 and v_t + c grad u = 0."""

    c: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.c < float("inf"):
            raise InputError(f"the wave speed must be positive, got {self.c!r}")

    def names(self, dim: int) -> list[str]:
        return ["u", *(f"v_{axis}" for axis in "xyz"[:dim])]

    def flux(self, state: Tensor, normal: Tensor) -> Tensor:
        scaled = self.c * state[0]
        return torch.stack([self.c * dot(state, normal), *(scaled * part for part in normal)])

    def speed(self, state: Tensor, normal: Tensor | None) -> Tensor:
        return torch.full_like(state[0], self.c)


@dataclass(frozen=True)
class Euler:
    """An ideal gas: density, momentum and total energy."""

    gamma: float = 1.4

    def __post_init__(self) -> None:
        if not 1 < self.gamma < float("inf"):
            raise InputError(f"gamma must be above one, got {self.gamma!r}")

    def names(self, dim: int) -> list[str]:
        return ["density", *(f"momentum_{axis}" for axis in "xyz"[:dim]), "energy"]

    def state(self, density: Tensor, velocity: Tensor, pressure: Tensor) -> Tensor:
        energy = pressure / (self.gamma - 1) + 0.5 * density * velocity.square().sum(0)
        return torch.stack([density, *(density * velocity), energy])

    def pressure(self, state: Tensor) -> Tensor:
        return (self.gamma - 1) * (state[-1] - 0.5 * dot(state, state[1:-1]) / state[0])

    def flux(self, state: Tensor, normal: Tensor) -> Tensor:
        mass, pressure = dot(state, normal), self.pressure(state)
        along = mass / state[0]
        momentum = [state[1 + axis] * along + pressure * part for axis, part in enumerate(normal)]
        return torch.stack([mass, *momentum, (state[-1] + pressure) * along])

    def speed(self, state: Tensor, normal: Tensor | None) -> Tensor:
        momentum = dot(state, state[1:-1]).sqrt() if normal is None else dot(state, normal).abs()
        return momentum / state[0] + torch.sqrt(self.gamma * self.pressure(state) / state[0])
