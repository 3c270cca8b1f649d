"""The geometry of curved elements, as polynomials of the solution's order P.

The weak form tests a uniform flux against polynomials of order P at most. So the metric terms
may be replaced by their projections onto those, inside an element and on its faces. The
projections are computed exactly, once, and a free stream is then kept to rounding by
quadratures of degree 2P, whatever the order of the mesh.
"""

from typing import NamedTuple

import numpy as np

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.curves import Curves
from meshfuse.dg.reference import interpolation, projection, reference
from meshfuse.dg.shapes import exact_quadrature


class Metrics(NamedTuple):
    """Nodal values, relative to the straight element's volume as in `Curves.metrics`."""

    jacobians: Doubles  # [elements, nodes]
    terms: Doubles  # [dim + 1, dim, elements, nodes]


def element_metrics(curves: Curves, order: int) -> Metrics:
    dim, count = curves.dim, len(curves.elements)
    points, weights = exact_quadrature(dim, order + max(order, dim * (curves.order - 1)))
    to_nodes = projection(interpolation(order, points), weights)
    shape = count, to_nodes.shape[1]
    metrics = Metrics(np.empty(shape), np.empty((dim + 1, dim, *shape)))
    for run, jacobians, terms in curves.metrics(points):
        metrics.jacobians[run], metrics.terms[:, :, run] = jacobians @ to_nodes, terms @ to_nodes
    return metrics


def outward_normals(curves: Curves, order: int, slots: Integers) -> Doubles:
    """[dim, faces, face nodes], for faces of curved elements.

    As for a straight face, a normal's length times dim is the face's measure over the element's.
    """
    dim, face_nodes = curves.dim, reference(curves.dim, order).face_nodes
    on_face, weights = exact_quadrature(dim - 1, order + max(order, (dim - 1) * (curves.order - 1)))
    elements, faces = np.divmod(slots, dim + 1)
    normals = np.empty((dim, len(slots), face_nodes.shape[1]))
    for face in np.unique(faces).tolist():
        points, own = np.insert(on_face, face, 0.0, 1), np.flatnonzero(faces == face)
        to_nodes = projection(interpolation(order, points)[face_nodes[face]], weights)
        holders = curves.only(np.searchsorted(curves.elements, elements[own]))
        for run, _, terms in holders.metrics(points):
            normals[:, own[run]] = -terms[face] @ to_nodes
    return normals
