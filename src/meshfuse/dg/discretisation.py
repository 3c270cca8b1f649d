"""A mesh with nodes of some order: its geometry, its integrals, and the right-hand side."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from meshfuse.dg.boundaries import Condition, FarField, Field, Periodic, Wall
from meshfuse.dg.equations import Equation
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.mesh import Integers, Mesh
from meshfuse.dg.reference import MAX_ORDER, reference

MAX_NODES = 100_000_000
_POINTS_AT_ONCE = 1 << 20  # of the quadrature


class _Faces(NamedTuple):
    slots: Tensor  # [faces], among all faces of all elements
    own: Tensor  # [faces, face nodes], among all nodes
    normals: Tensor  # [dim, faces, 1]
    scales: Tensor  # [faces, 1]: the face's measure over the element's


class Discretisation:
    """`equation` on `mesh` with polynomials of `order`. A state is [fields, elements, nodes].

    Boundary faces that `conditions` does not name, and those without a name, take `default`.
    """

    def __init__(
        self,
        mesh: Mesh,
        order: int,
        equation: Equation,
        conditions: Mapping[str, Condition] | None = None,
        *,
        default: Wall | FarField = Wall(),  # noqa: B008
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
            raise InputError(f"the order must be from 1 to {MAX_ORDER}, got {order!r}")
        if (count := len(mesh.elements) * math.comb(order + mesh.dim, order)) > MAX_NODES:
            raise InputError(f"{count:,} nodes are more than the limit of {MAX_NODES:,}")
        self.mesh, self.order, self.equation = mesh, order, equation
        self.device = torch.device(device)
        self._reference = element = reference(mesh.dim, order)
        corners = mesh.corners()
        # [dim + 1, dim, elements]: of each barycentric coordinate.
        gradients = np.linalg.inv(corners[:, 1:] - corners[:, :1]).transpose(2, 1, 0)
        gradients = np.concatenate([-gradients.sum(0, keepdims=True), gradients])
        self._points = np.einsum("nv,evd->den", element.nodes, corners)
        self._outward = -gradients.transpose(1, 2, 0).reshape(mesh.dim, -1)  # [dim, faces]

        self.points = self._tensor(self._points)  # [dim, elements, nodes]
        self.inradii = self._tensor(1 / np.linalg.norm(gradients, axis=1).sum(0))
        self._volumes = self._tensor(mesh.volumes)
        self._metric = self._tensor(gradients[1:, :, :, None])
        # Taken at the nodes, a flux that is not linear would cost up to one order of accuracy.
        self._to_samples = None if equation.is_linear else self._tensor(element.to_samples)
        stiffness = element.stiffness
        stiffness = stiffness if equation.is_linear else element.from_samples @ stiffness
        self._stiffness, self._lift = self._tensor(stiffness), self._tensor(element.lift)
        self._connect(dict(conditions or {}), default)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def _nodes_of(self, slots: Integers) -> Integers:
        elements, faces = np.divmod(slots, self.mesh.dim + 1)
        nodes: Integers = (
            elements[:, None] * self._points.shape[2] + self._reference.face_nodes[faces]
        )
        return nodes

    def _faces(self, slots: Integers) -> _Faces:
        outward = self._outward[:, slots, None]
        length = np.linalg.norm(outward, axis=0)
        arrays = slots, self._nodes_of(slots), outward / length, self.mesh.dim * length
        return _Faces(*map(self._tensor, arrays))

    def _opposite_nodes(self, name: str, other: str) -> Integers:
        """For the nodes of one side of a periodic pair, those of the other."""
        own, theirs = (self._nodes_of(self.mesh.named[side]) for side in (name, other))
        points = self._points.reshape(self.mesh.dim, -1).T
        shifted = points[own] + (points[theirs].mean((0, 1)) - points[own].mean((0, 1)))
        _, partners = KDTree(points[theirs].mean(1)).query(shifted.mean(1))
        gaps = np.linalg.norm(shifted[:, :, None] - points[theirs[partners]][:, None], axis=-1)
        is_matched = gaps.min(2).max(1) < 1e-6 * np.ptp(shifted, 1).max(1)
        if not is_matched.all() or len(own) != len(theirs):
            where = place(points[own[is_matched.argmin()]].mean(0))
            raise InputError(f"{other!r} is no translation of {name!r}: see the face at {where}")
        return np.take_along_axis(theirs[partners], gaps.argmin(2), 1)

    def _connect(self, conditions: dict[str, Condition], default: Wall | FarField) -> None:
        mesh = self.mesh
        pairs = [(n, c.other) for n, c in conditions.items() if isinstance(c, Periodic)]
        names = [*conditions, *(other for _, other in pairs)]
        for name in names:
            if name not in mesh.named:
                known = ", ".join(map(repr, mesh.named)) or "none"
                raise InputError(f"the mesh has no boundary {name!r}; it has {known}")
            if names.count(name) > 1:
                raise InputError(f"the boundary {name!r} has two conditions")
        inner = np.flatnonzero(mesh.across >= 0)
        slots, opposite = [inner], [self._nodes_of(mesh.across[inner])]
        for pair in pairs:
            for name, other in (pair, pair[::-1]):
                slots.append(mesh.named[name])
                opposite.append(self._opposite_nodes(name, other))
        self._interior = self._faces(np.concatenate(slots))
        self._opposite = self._tensor(np.concatenate(opposite))

        unnamed = np.setdiff1d(
            np.flatnonzero(mesh.across < 0), np.concatenate([inner[:0], *mesh.named.values()])
        )
        groups = [(mesh.named[name], default) for name in mesh.named if name not in names]
        groups += [(mesh.named[n], c) for n, c in conditions.items() if not isinstance(c, Periodic)]
        groups += [(unnamed, default)] if unnamed.size else []
        self._boundaries = []
        for group, condition in groups:
            faces = self._faces(group)
            self._boundaries.append((faces, self.points.flatten(1)[:, faces.own], condition))

    def _face_flux(self, inside: Tensor, outside: Tensor, faces: _Faces) -> Tensor:
        equation, normals = self.equation, faces.normals
        central = equation.flux(inside, normals) + equation.flux(outside, normals)
        return (central + equation.upwinding(inside, outside, normals)) * (0.5 * faces.scales)

    def rate(self, state: Tensor, time: Tensor) -> Tensor:
        """The state's derivative in time: the function to compile."""
        samples = state if self._to_samples is None else state @ self._to_samples
        terms = [
            self.equation.flux(samples, direction) @ stiffness
            for direction, stiffness in zip(self._metric, self._stiffness, strict=True)
        ]
        nodes, interior = state.flatten(1), self._interior
        sides, face_nodes = self.mesh.dim + 1, interior.own.shape[1]
        flux = state.new_zeros(len(state), state.shape[1] * sides, face_nodes)
        inner = self._face_flux(nodes[:, interior.own], nodes[:, self._opposite], interior)
        flux = flux.index_copy(1, interior.slots, inner)
        for faces, points, condition in self._boundaries:
            inside = nodes[:, faces.own]
            outside = condition.outside(inside, faces.normals, points, time)
            flux = flux.index_copy(1, faces.slots, self._face_flux(inside, outside, faces))
        return sum(terms[1:], terms[0]) - flux.reshape(*state.shape[:2], -1) @ self._lift

    def integral(self, values: Tensor) -> Tensor:
        """Over the mesh, of nodal values [..., elements, nodes]."""
        return values @ self._tensor(self._reference.mass.sum(0)) @ self._volumes

    def error(self, state: Tensor, exact: Field, time: float) -> float:
        """The L2 norm, over all fields, of the distance from `exact`."""
        element = self._reference
        to_points, weights, when = map(self._tensor, (element.to_points, element.weights, time))
        total, size = 0.0, _POINTS_AT_ONCE // len(weights)
        parts = state.split(size, 1), self.points.split(size, 1), self._volumes.split(size)
        for values, points, volumes in zip(*parts, strict=True):
            distance = values @ to_points - exact(points @ to_points, when.reshape(()))
            total += float(distance.square().sum(0) @ weights @ volumes)
        return math.sqrt(total)
