"""Conservation laws. A state is [fields, ...], and a normal [dim, ...] of any length."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from meshfuse.dg.errors import InputError


class Equation(Protocol):
    is_linear: ClassVar[bool]

    def names(self, dim: int) -> list[str]:
        """Of the fields. Fields 1 to dim are a vector, which a wall reflects."""

    def constants(self) -> dict[str, float]:
        """Those that give a state its meaning, by name. A restart file records them."""

    def flux(self, state: Tensor, normal: Tensor) -> Tensor: ...

    def upwinding(self, inside: Tensor, outside: Tensor, normal: Tensor) -> Tensor:
        """The waves in the jump from outside to inside, each times its speed along a unit normal.

        Damping all at the fastest speed, as Rusanov's flux does, costs even orders their accuracy.
        """

    def speed(self, state: Tensor) -> Tensor:
        """Of the fastest wave in any direction; NaN where the state is not physical."""


def _inner(left: Any, right: Any) -> Tensor:
    """Term by term, so that it fuses with the pointwise work around it."""
    total: Tensor = left[0] * right[0]
    for axis in range(1, len(right)):
        total = total + left[axis] * right[axis]
    return total


def dot(state: Tensor, normal: Tensor) -> Tensor:
    """Of a state's vector."""
    return _inner(state[1:], normal)


def reflected(state: Tensor, normal: Tensor) -> Tensor:
    """The state with its vector mirrored in a plane, which has that unit normal."""
    dim = len(normal)
    mirrored = state[1 : 1 + dim] - 2 * dot(state, normal) * normal
    return torch.cat([state[:1], mirrored, state[1 + dim :]])


def rotated(state: Tensor, rotation: Tensor) -> Tensor:
    """The state with its vector turned by matrices [dim, dim, ...]."""
    return torch.stack(
        [state[0], *(dot(state, row) for row in rotation), *state[1 + len(rotation) :]]
    )


@dataclass(frozen=True)
class Wave:
    """u_t + c div v = 0 and v_t + c grad u = 0."""

    c: float = 1.0
    is_linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 < self.c < float("inf"):
            raise InputError(f"the wave speed must be positive, got {self.c!r}")

    def names(self, dim: int) -> list[str]:
        return ["u", *(f"v_{axis}" for axis in "xyz"[:dim])]

    def constants(self) -> dict[str, float]:
        return {"c": float(self.c)}

    def flux(self, state: Tensor, normal: Tensor) -> Tensor:
        scaled = self.c * state[0]
        return torch.stack([self.c * dot(state, normal), *(scaled * part for part in normal)])

    def upwinding(self, inside: Tensor, outside: Tensor, normal: Tensor) -> Tensor:
        jump = inside - outside
        along = self.c * dot(jump, normal)
        return torch.stack([self.c * jump[0], *(along * part for part in normal)])

    def speed(self, state: Tensor) -> Tensor:
        return torch.full_like(state[0], self.c)


@dataclass(frozen=True)
class Euler:
    """An ideal gas: density, momentum and total energy."""

    gamma: float = 1.4
    is_linear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 1 < self.gamma < float("inf"):
            raise InputError(f"gamma must be above one, got {self.gamma!r}")

    def names(self, dim: int) -> list[str]:
        return ["density", *(f"momentum_{axis}" for axis in "xyz"[:dim]), "energy"]

    def constants(self) -> dict[str, float]:
        return {"gamma": float(self.gamma)}

    def state(self, density: Tensor, velocity: Tensor, pressure: Tensor) -> Tensor:
        """Each may be constant: a tensor without axes, or for the velocity one of shape [dim]."""
        energy = pressure / (self.gamma - 1) + 0.5 * density * velocity.square().sum(0)
        if not density.shape == velocity.shape[1:] == energy.shape:
            # Taken as a whole, a constant velocity would be broadcast along the axis of the nodes.
            density = density.expand_as(energy)
            velocity = torch.stack([part.expand_as(energy) for part in velocity])
        return torch.stack([density, *(density * velocity), energy])

    def pressure(self, state: Tensor) -> Tensor:
        return (self.gamma - 1) * (state[-1] - 0.5 * dot(state, state[1:-1]) / state[0])

    def mach(self, state: Tensor) -> Tensor:
        return torch.sqrt(dot(state, state[1:-1]) / (self.gamma * self.pressure(state) * state[0]))

    def flux(self, state: Tensor, normal: Tensor) -> Tensor:
        mass, pressure = dot(state, normal), self.pressure(state)
        along = mass / state[0]
        momentum = [state[1 + axis] * along + pressure * part for axis, part in enumerate(normal)]
        return torch.stack([mass, *momentum, (state[-1] + pressure) * along])

    def upwinding(self, inside: Tensor, outside: Tensor, normal: Tensor) -> Tensor:
        """Roe's, with Harten and Hyman's entropy fix."""
        axes, pressures = range(len(normal)), (self.pressure(inside), self.pressure(outside))
        density = torch.sqrt(inside[0] * outside[0])
        weights = 1 / (inside[0] + density), 1 / (outside[0] + density)  # of Roe's mean, by density
        velocity = [inside[1 + a] * weights[0] + outside[1 + a] * weights[1] for a in axes]
        enthalpy = (inside[-1] + pressures[0]) * weights[0]
        enthalpy = enthalpy + (outside[-1] + pressures[1]) * weights[1]
        kinetic, along = 0.5 * _inner(velocity, velocity), _inner(velocity, normal)
        squared = (self.gamma - 1) * (enthalpy - kinetic)
        sound = torch.sqrt(squared)

        # Roe's flux does not damp a sound wave that stands still, so an expansion through the speed
        # of sound would stay a jump. Each is therefore damped at no less than half the spread of
        # its speed across the face, which is (gamma + 1) / 2 times that of the flow's. The floor
        # is negative in a compression, and vanishes with the jump in smooth flow.
        jump, drift = inside - outside, along.abs()
        closing = dot(jump, normal) - along * jump[0]  # the jump in velocity, times the density
        floor = -0.25 * (self.gamma + 1) * closing / density
        forward, backward = (
            (along + sound).abs().maximum(floor),
            (along - sound).abs().maximum(floor),
        )

        # Every wave is damped at the flow's speed, and the two sound waves by their excess too.
        pressed, pushed = pressures[0] - pressures[1], sound * closing
        ahead = (forward - drift) * (pressed + pushed) / (2 * squared)
        behind = (backward - drift) * (pressed - pushed) / (2 * squared)
        both, net = ahead + behind, sound * (ahead - behind)
        momentum = [both * velocity[a] + net * normal[a] for a in axes]
        return torch.stack([both, *momentum, both * enthalpy + net * along]) + drift * jump

    def speed(self, state: Tensor) -> Tensor:
        momentum = dot(state, state[1:-1]).sqrt()
        speed = momentum / state[0] + torch.sqrt(self.gamma * self.pressure(state) / state[0])
        return speed.where(state[0] > 0, torch.nan)  # a negative pressure would cancel the sign
