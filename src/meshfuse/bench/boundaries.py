"""A discontinuous Galerkin right-hand side with one flux call for each neighbouring rank."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.batching import batched

FIELDS, NODES, FACES, FACE_NODES = 5, 20, 4, 10  # the Euler equations on tetrahedra of order 3
GAMMA = 1.4


class Faces(NamedTuple):
    slots: Tensor  # [faces], among all faces of all elements
    own: Tensor  # [faces, face nodes], among all nodes
    other: Tensor  # the same for the interior; else the states that were received
    normals: Tensor  # [3, faces, 1]


def _flux(state: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    density, energy, momentum = state[0], state[4], [state[1 + axis] for axis in range(3)]
    kinetic = momentum[0] * momentum[0] + momentum[1] * momentum[1] + momentum[2] * momentum[2]
    pressure = (GAMMA - 1) * (energy - 0.5 * kinetic / density)
    speed = (momentum[0] * normal[0] + momentum[1] * normal[1] + momentum[2] * normal[2]) / density
    carried = [part * speed + pressure * normal[axis] for axis, part in enumerate(momentum)]
    flux = torch.stack([density * speed, *carried, (energy + pressure) * speed])
    return flux, speed.abs() + torch.sqrt(GAMMA * pressure / density)


def _face_flux(nodes: Tensor, own: Tensor, outside: Tensor, normals: Tensor) -> Tensor:
    inside = nodes[:, own]
    (ours, our_speed), (theirs, their_speed) = _flux(inside, normals), _flux(outside, normals)
    return 0.5 * (ours + theirs) + 0.5 * torch.maximum(our_speed, their_speed) * (inside - outside)


def right_hand_side(
    state: Tensor,
    metric: Tensor,
    stiffness: Tensor,
    lift: Tensor,
    interior: Faces,
    neighbours: list[Faces],
    explicit: bool = False,
) -> Tensor:
    """With `explicit`, the neighbours go through `meshfuse.batched`."""
    volume = sum(_flux(state, metric[axis])[0] @ stiffness[axis] for axis in range(3))
    nodes = state.reshape(FIELDS, -1)
    inner = _face_flux(nodes, interior.own, nodes[:, interior.other], interior.normals)
    flux = state.new_zeros(FIELDS, FACES * state.shape[1], FACE_NODES)
    flux = flux.index_copy(1, interior.slots, inner)
    calls = [(nodes, faces.own, faces.other, faces.normals) for faces in neighbours]
    joined = batched(_face_flux, (None, 0, 1, 1), 1)(calls) if explicit else []
    for at, faces in enumerate(neighbours):
        flux = flux.index_copy(1, faces.slots, joined[at] if explicit else _face_flux(*calls[at]))
    return volume - flux.reshape(FIELDS, -1, FACES * FACE_NODES) @ lift


def arguments(elements: int, neighbours: int, device: str) -> tuple[Any, ...]:
    """The neighbours share a twentieth of the faces, and no two have as many."""
    torch.manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, device=device)

    def states(*shape: int) -> Tensor:
        at_rest = torch.tensor([1.0, 0, 0, 0, 3], device=device)
        return at_rest[:, None, None] + 0.2 * uniform(FIELDS, *shape)

    def nodes_of(element: Tensor) -> Tensor:
        first = element * NODES + 3 * (torch.arange(len(element), device=device) % FACES)
        return first[:, None] + torch.arange(FACE_NODES, device=device)

    def faces(slots: Tensor, other: Tensor) -> Faces:
        return Faces(slots.clone(), nodes_of(slots // FACES), other, uniform(3, len(slots), 1))

    counts = [elements // 5 // neighbours + extra for extra in range(neighbours)]
    all_slots = torch.arange(FACES * elements, device=device)
    *shared, inner = all_slots.split([*counts, len(all_slots) - sum(counts)])
    steps = torch.tensor([1, -1, 120, -2400], device=device)  # as in a box that is numbered by rows
    interior = faces(inner, nodes_of((inner // FACES + steps[inner % FACES]) % elements))
    operators = (
        uniform(3, 3, elements, 1),
        uniform(3, NODES, NODES),
        uniform(FACES * FACE_NODES, NODES),
    )
    outer = [faces(slots, states(len(slots), FACE_NODES)) for slots in shared]
    return states(elements, NODES), *operators, interior, outer
