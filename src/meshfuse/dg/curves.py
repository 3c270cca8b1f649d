"""The curved elements of a mesh, each as a straight element plus a polynomial *bend*."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import root

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg import shapes

# A node this near its straight place, as a share of its distance from the corners, is taken to be
# there. Gmsh places the nodes of straight sides no more exactly.
_STRAIGHT = 1e-9
_POINTS_AT_ONCE = 1 << 18


def batches(count: int, points: int) -> Iterator[slice]:
    """Runs of elements that have this many points each, so that temporary arrays stay small."""
    size = max(_POINTS_AT_ONCE // points, 1)
    return (slice(start, start + size) for start in range(0, count, size))


class Curves(NamedTuple):
    """Only the curved elements. Their nodes follow their vertices in ascending order."""

    order: int
    elements: Integers  # ascending
    corners: Doubles  # [elements, dim + 1, dim]
    bends: Doubles  # [elements, nodes, dim]: from each node's straight place to its true one

    @property
    def dim(self) -> int:
        return int(self.corners.shape[2])

    def only(self, kept: Integers | slice) -> "Curves":
        return Curves(self.order, self.elements[kept], self.corners[kept], self.bends[kept])

    def among(self, elements: Integers) -> "Curves":
        """Those in the ascending `elements`, and numbered by their places there."""
        own = self.only(np.flatnonzero(np.isin(self.elements, elements)))
        return own._replace(elements=np.searchsorted(elements, own.elements))

    def positions(self, points: Doubles) -> Doubles:
        """[elements, points, dim], of barycentric points [points, dim + 1]."""
        return points @ self.corners + shapes.shape_functions(self.order, points) @ self.bends

    def metrics(self, points: Doubles) -> Iterator[tuple[slice, Doubles, Doubles]]:
        """For each run of elements, the Jacobians and the metric terms at barycentric points.

        The Jacobian [elements, points] is relative to the straight element's. The metric terms
        [dim + 1, dim, elements, points] are the barycentric coordinates' gradients times that.
        """
        derivatives = shapes.shape_derivatives(self.order, points)
        for run in batches(len(self.elements), len(points)):
            edges = self.corners[run, 1:] - self.corners[run, :1]
            tangents = edges.transpose(1, 0, 2)[:, :, None] + derivatives[:, None] @ self.bends[run]
            if self.dim == 2:
                cofactors = np.stack([tangents[1, ..., ::-1], -tangents[0, ..., ::-1]]) * [1, -1]
            else:
                cofactors = np.cross(tangents[[1, 2, 0]], tangents[[2, 0, 1]])
            terms = cofactors / np.linalg.det(edges)[:, None, None]
            jacobians = (terms[0] * tangents[0]).sum(2)
            terms = np.concatenate([-terms.sum(0, keepdims=True), terms])
            yield run, jacobians, terms.transpose(0, 3, 1, 2)

    def coordinates_of(self, point: Doubles, number: int) -> Doubles:
        """A point's barycentric coordinates in one of the elements; -inf if none are found."""
        element, size = self.only(slice(number, number + 1)), np.ptp(self.corners[number], 0).max()

        def miss(others: Doubles) -> Doubles:
            return (element.positions(np.array([[1 - others.sum(), *others]]))[0, 0] - point) / size

        found = root(miss, np.full(self.dim, 1 / (self.dim + 1)), tol=1e-13)
        if not np.abs(found.fun).max() < 1e-7:
            return np.full(self.dim + 1, -np.inf)
        return np.array([1 - found.x.sum(), *found.x])

    def relative_volumes(self) -> Doubles:
        """Each element's volume over that of the straight one."""
        points, weights = shapes.exact_quadrature(self.dim, self.dim * (self.order - 1))
        return np.concatenate([[], *(own @ weights for _, own, _ in self.metrics(points))])

    def first_tangle(self) -> tuple[int, Doubles] | None:
        """An element whose Jacobian is not positive everywhere, and the position where it is least.

        The Jacobian is sampled on a lattice, which takes in the corners, the edges and the faces.
        """
        fineness = 8 * self.order if self.dim == 2 else min(4 * self.order, 24)
        points = shapes.node_steps(self.dim, fineness) / fineness
        with np.errstate(all="ignore"):  # a node may be anywhere, and NaN counts as a tangle
            for run, jacobians, _ in self.metrics(points):
                if len(tangled := np.flatnonzero(~(jacobians > 0).all(1))):
                    element, least = (
                        self.only(run).only(tangled[:1]),
                        jacobians[tangled[0]].argmin(),
                    )
                    position = element.positions(points[[least]])[0, 0]
                    if not np.isfinite(position).all():
                        position = element.corners[0].mean(0)
                    position[np.abs(position) < 1e-12 * np.ptp(element.corners)] = (
                        0  # mere rounding
                    )
                    return int(element.elements[0]), position
        return None

    def face_slots(self) -> Integers:
        """The slots of the faces that are curved, ascending."""
        is_on = shapes.node_steps(self.dim, self.order) == 0  # [nodes, faces]
        elements, faces = np.nonzero(self.bends.any(2) @ is_on)
        return self.elements[elements] * (self.dim + 1) + faces

    def face_bends(self, slots: Integers, vertices: Integers | None = None) -> Doubles:
        """[faces, face nodes, dim], which is zero for straight faces.

        `vertices` [faces, dim] lists each face's vertices in another order, which its nodes follow.
        """
        steps = shapes.node_steps(self.dim, self.order)
        steps = steps[steps[:, 0] == 0, 1:]
        bends = np.zeros((len(slots), len(steps), self.dim))
        own = np.flatnonzero(np.isin(slots // (self.dim + 1), self.elements))
        elements, faces = np.divmod(slots[own], self.dim + 1)
        places = np.arange(self.dim) if vertices is None else vertices[own]
        corners = places + (places >= faces[:, None])  # face f lacks the corner f
        nodes = shapes.find_nodes(steps @ np.eye(self.dim + 1, dtype=int)[corners], self.order)
        bends[own] = self.bends[np.searchsorted(self.elements, elements)[:, None], nodes]
        return bends


def raised(vertices: Doubles, elements: Integers, order: int) -> tuple[Doubles, Integers]:
    """Straight elements with the nodes of that order. Moving the new vertices then bends them."""
    corners = elements.shape[1]
    steps = shapes.node_steps(corners - 1, order)[corners:]
    points = (steps / order @ vertices[elements]).reshape(-1, corners - 1)
    numbers = len(vertices) + np.arange(len(points)).reshape(len(elements), len(steps))
    return np.concatenate([vertices, points]), np.hstack([elements, numbers])


def find_curves(vertices: Doubles, elements: Integers) -> Curves | None:
    """The curved ones of `elements` [count, nodes], whose nodes are in Gmsh's order."""
    dim = vertices.shape[1]
    if (order := shapes.shape_orders(dim)[elements.shape[1]]) == 1:
        return None
    steps, found = shapes.node_steps(dim, order), []
    for run in batches(len(elements), len(steps)):
        ranks = elements[run, : dim + 1].argsort(1).argsort(1)
        nodes = shapes.find_nodes(steps[:, ranks].transpose(1, 0, 2), order)
        points = vertices[np.take_along_axis(elements[run], nodes, 1)]
        corners = points[:, : dim + 1]
        straight = steps / order @ corners
        # The tolerance depends only on the corners of a node's own edge or face, so all elements
        # that share the node agree on it, and no gap opens between them.
        distances = np.linalg.norm(straight[:, :, None] - corners[:, None], axis=3)
        rounding = 16 * np.finfo(float).eps * np.abs(straight).max(2)
        tolerance = _STRAIGHT * (distances * (steps > 0)).max(2) + rounding
        bends = points - straight
        bends[np.abs(bends).max(2) <= tolerance] = 0
        kept = np.flatnonzero(bends.any((1, 2)))
        found.append((run.start + kept, corners[kept], bends[kept]))
    numbers, corners, bends = map(np.concatenate, zip(*found, strict=True))
    return Curves(order, numbers, corners, bends) if len(numbers) else None
