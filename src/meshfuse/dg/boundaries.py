"""Boundary conditions: each gives the state outside a face."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfuse.dg.equations import dot

# The state [fields, ...] at points [dim, ...], at a time that is a tensor without axes.
Field = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Wall:
    """Nothing passes, and the flow slips along it."""

    def outside(self, inside: Tensor, normals: Tensor, points: Tensor, time: Tensor) -> Tensor:
        dim = len(normals)
        reflected = inside[1 : 1 + dim] - 2 * dot(inside, normals) * normals
        return torch.cat([inside[:1], reflected, inside[1 + dim :]])


@dataclass(frozen=True)
class FarField:
    """`state(points, time)` lies outside, and the flux lets in what travels inward."""

    state: Field

    def outside(self, inside: Tensor, normals: Tensor, points: Tensor, time: Tensor) -> Tensor:
        return self.state(points, time)


@dataclass(frozen=True)
class Periodic:
    """Joined to the boundary `other`, of which it is a translation. Name only one of the two."""

    other: str


Condition = Wall | FarField | Periodic
