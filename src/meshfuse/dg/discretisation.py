"""A mesh with nodes of some order: its geometry, its integrals, and the right-hand side."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshfuse.arrays import Integers
from meshfuse.dg.boundaries import Condition, FarField, Field, Wall, evaluate
from meshfuse.dg.equations import Equation, rotated
from meshfuse.dg.errors import InputError
from meshfuse.dg.geometry import barycentric_gradients, signed_volumes
from meshfuse.dg.joining import JoinedMesh, divide
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.mesh import Mesh, require_size
from meshfuse.dg.reference import MAX_ORDER, reference
from meshfuse.dg.topology import Domain, Piece
from meshfuse.distributed.halo import Halo
from meshfuse.distributed.world import World

MAX_NODES = 100_000_000
_POINTS_AT_ONCE = 1 << 20  # of the quadrature


class _Faces(NamedTuple):
    slots: Tensor  # [faces], among all faces of all elements
    own: Tensor  # [faces, face nodes], among all nodes
    normals: Tensor  # [dim, faces, 1]
    scales: Tensor  # [faces, 1]: the face's measure over the element's
    rotations: Tensor | None = None  # [dim, dim, faces, 1], for the vector across a periodic face


class Discretisation:
    """`equation` on `mesh` with polynomials of `order`. A state is [fields, elements, nodes].

    A condition reaches every face of its group, and inner faces from both sides. Outer faces that
    no condition names are periodic if the mesh says so, and otherwise take `default`.
    In a `world` of several ranks, each holds the state of its own `elements`.
    """

    def __init__(
        self,
        mesh: Mesh | PeriodicBox,
        order: int,
        equation: Equation,
        conditions: Mapping[str, Condition] | None = None,
        *,
        default: Wall | FarField = Wall(),  # noqa: B008
        device: torch.device | str | None = None,
        world: World | None = None,
    ) -> None:
        if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
            raise InputError(f"the order must be from 1 to {MAX_ORDER}, got {order!r}")
        self.device = torch.device(device or (world.device if world else "cpu"))
        self.world = world = world or World(device=self.device)
        conditions = conditions or {}
        self.domain: Domain = (
            JoinedMesh(mesh, conditions, default) if isinstance(mesh, Mesh) else mesh
        )
        require_size(-(-self.domain.count // world.size))
        count = self.domain.count * math.comb(order + mesh.dim, order) // world.size
        if count > MAX_NODES:
            raise InputError(f"{count:,} nodes are more than the limit of {MAX_NODES:,} for a rank")
        if isinstance(mesh, Mesh):
            division = divide(self.domain, world)
        else:
            division = mesh.divide(world.rank, world.size)
        self.mesh, self.order, self.equation = mesh, order, equation
        self.elements = division.elements  # this rank's, by their numbers in the mesh
        self._reference = element = reference(mesh.dim, order)
        corners = self.domain.corners(self.elements)
        gradients = barycentric_gradients(corners)  # [dim + 1, dim, elements]
        self._points = np.einsum("nv,evd->den", element.nodes, corners)
        self._outward = -gradients.transpose(1, 2, 0).reshape(mesh.dim, -1)  # [dim, faces]

        self.points = self._tensor(self._points)  # [dim, elements, nodes]
        self.inradii = self._tensor(1 / np.linalg.norm(gradients, axis=1).sum(0))
        self._volumes = self._tensor(np.abs(signed_volumes(corners)))
        self._metric = self._tensor(gradients[1:, :, :, None])
        # Taken at the nodes, a flux that is not linear would cost up to one order of accuracy.
        self._to_samples = None if equation.is_linear else self._tensor(element.to_samples)
        stiffness = element.stiffness
        stiffness = stiffness if equation.is_linear else element.from_samples @ stiffness
        self._stiffness, self._lift = self._tensor(stiffness), self._tensor(element.lift)
        self._connect(Piece(self.domain, division, world.rank, world.size), conditions, default)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def _nodes_of(self, slots: Integers, twists: Integers | int = 0) -> Integers:
        (elements, faces), element = np.divmod(slots, self.mesh.dim + 1), self._reference
        own = element.face_nodes[:, element.twisted][faces, twists]
        nodes: Integers = elements[:, None] * len(element.nodes) + own
        return nodes

    def _faces(self, slots: Integers) -> _Faces:
        outward = self._outward[:, slots, None]
        length = np.linalg.norm(outward, axis=0)
        arrays = slots, self._nodes_of(slots), outward / length, self.mesh.dim * length
        return _Faces(*map(self._tensor, arrays))

    def _joined_faces(self, piece: Piece, slots: Integers) -> _Faces:
        faces, turns = self._faces(slots), piece.turns[slots]
        if not turns.any():
            return faces
        rotations = piece.rotations[turns].transpose(1, 2, 0)[..., None]
        return faces._replace(rotations=self._tensor(rotations))

    def _connect(self, piece: Piece, conditions: Mapping[str, Any], default: Any) -> None:
        # The few faces that a rotation joins are kept apart, so that the others pay nothing.
        is_turned = piece.turns[piece.inner] > 0
        self._interiors = []
        for kept in (~is_turned, is_turned) if is_turned.any() else (~is_turned,):
            opposite = self._nodes_of(piece.opposite[kept], piece.inner_twists[kept])
            faces = self._joined_faces(piece, piece.inner[kept])
            self._interiors.append((faces, self._tensor(opposite)))
        groups = [(slots, conditions.get(name, default)) for name, slots in piece.named.items()]
        self._boundaries = []
        for slots, condition in [*groups, (piece.unnamed, default)]:
            if slots.size:
                faces = self._faces(slots)
                self._boundaries.append((faces, self.points.flatten(1)[:, faces.own], condition))

        # All neighbours' faces arrive in one buffer, so the graph is the same for any number.
        self._shared, self._halo = self._joined_faces(piece, piece.received), None
        if self.world.size > 1:
            sent = self._nodes_of(piece.sent, piece.sent_twists)
            counts = (piece.counts * sent.shape[1]).tolist()
            self._halo = Halo(self._tensor(sent.ravel()), counts, counts, self.world.group)

    def _face_flux(self, inside: Tensor, outside: Tensor, faces: _Faces) -> Tensor:
        equation, normals = self.equation, faces.normals
        if faces.rotations is not None:
            outside = rotated(outside, faces.rotations)
        central = equation.flux(inside, normals) + equation.flux(outside, normals)
        return (central + equation.upwinding(inside, outside, normals)) * (0.5 * faces.scales)

    def rate(self, values: Tensor, time: Tensor) -> Tensor:
        """The derivative of `values` in time: the function to compile."""
        nodes, halo = values.flatten(1), self._halo
        pending = None if halo is None else halo.start(nodes, 1)
        samples = values if self._to_samples is None else values @ self._to_samples
        terms = [
            self.equation.flux(samples, direction) @ stiffness
            for direction, stiffness in zip(self._metric, self._stiffness, strict=True)
        ]
        sides, face_nodes = self.mesh.dim + 1, self._shared.own.shape[1]
        flux = values.new_zeros(len(values), values.shape[1] * sides, face_nodes)
        for faces, opposite in self._interiors:
            inner = self._face_flux(nodes[:, faces.own], nodes[:, opposite], faces)
            flux = flux.index_copy(1, faces.slots, inner)
        for faces, points, condition in self._boundaries:
            inside = nodes[:, faces.own]
            outside = condition.outside(inside, faces.normals, points, time)
            flux = flux.index_copy(1, faces.slots, self._face_flux(inside, outside, faces))
        if halo is not None and pending is not None:
            faces = self._shared
            outside = halo.wait(pending, 1).unflatten(1, faces.own.shape)
            shared = self._face_flux(nodes[:, faces.own], outside, faces)
            flux = flux.index_copy(1, faces.slots, shared)
        lifted = flux.reshape(*values.shape[:2], len(self._lift)) @ self._lift
        return sum(terms[1:], terms[0]) - lifted

    def integral(self, values: Tensor) -> Tensor:
        """Over the whole mesh, of nodal values [..., elements, nodes]."""
        own = values @ self._tensor(self._reference.mass.sum(0)) @ self._volumes
        return own if self.world.size == 1 else self.world.sum(own)

    def error(self, values: Tensor, exact: Field, time: float) -> float:
        """The L2 norm, over all fields, of the distance from `exact`."""
        element = self._reference
        to_points, weights, when = map(self._tensor, (element.to_points, element.weights, time))
        total, size = 0.0, _POINTS_AT_ONCE // len(weights)
        parts = values.split(size, 1), self.points.split(size, 1), self._volumes.split(size)
        for own, points, volumes in zip(*parts, strict=True):
            distance = own @ to_points - evaluate(
                exact, points @ to_points, when.reshape(()), len(own)
            )
            total += float(distance.square().sum(0) @ weights @ volumes)
        return math.sqrt(self.world.sum(torch.tensor(total, dtype=torch.float64)))
