"""The reference triangle or tetrahedron, scaled so that it and each face have measure one."""

import functools
from typing import Any, NamedTuple

import modepy
import numpy as np

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.topology import twists

MAX_ORDER = 5


class Reference(NamedTuple):
    """Matrices act from the right, on rows of nodal values."""

    nodes: Doubles  # [nodes, dim + 1], barycentric
    mass: Doubles  # [nodes, nodes]
    stiffness: Doubles  # [dim, nodes, nodes]: weak derivatives along coordinates 1 to dim
    to_samples: Doubles  # [nodes, samples]: a quadrature for a flux that is not linear
    from_samples: Doubles  # [samples, nodes]: the projection onto the polynomials
    face_nodes: Integers  # [faces, face nodes], ordered by the face's own coordinates
    twisted: Integers  # [twists, face nodes]: where the other side of a face has each node
    lift: Doubles  # [faces * face nodes, nodes]
    to_face_samples: Doubles  # [face nodes, face samples]: a quadrature for curved faces
    from_face_samples: Doubles  # [face samples, face nodes]
    cells: Integers  # the small simplices between the nodes, for drawing
    weights: Doubles  # [points]: a quadrature for errors
    to_points: Doubles  # [nodes, points]
    points: Doubles  # [points, dim + 1], barycentric


def _barycentric(points: Any) -> Doubles:
    """From modepy's [dim, count], whose simplex runs from -1 to 1."""
    others = (points.T + 1) / 2
    return np.column_stack([1 - others.sum(1), others])


def _quadrature(dim: int, order: int) -> tuple[Doubles, Doubles]:
    rule = modepy.quadrature_for_space(modepy.PN(dim, order), modepy.Simplex(dim))
    return _barycentric(rule.nodes.reshape(dim, -1)), rule.weights / rule.weights.sum()


@functools.cache
def _basis(dim: int, order: int) -> tuple[modepy.Basis, Any]:
    """modepy's basis, and the nodes in its coordinates."""
    shape, space = modepy.Simplex(dim), modepy.PN(dim, order)
    unit_nodes = modepy.edge_clustered_nodes_for_space(space, shape)
    return modepy.orthonormal_basis_for_space(space, shape), unit_nodes


def interpolation(order: int, points: Doubles) -> Doubles:
    """[nodes, points]: from nodal values to those at barycentric points [points, dim + 1]."""
    basis, unit_nodes = _basis(points.shape[1] - 1, order)
    matrix: Any = modepy.resampling_matrix(basis.functions, 2 * points.T[1:] - 1, unit_nodes)
    return matrix.T


def projection(to_points: Doubles, weights: Doubles) -> Doubles:
    """[points, nodes]: from the values at a quadrature's points to the nearest polynomial."""
    weighted = to_points * weights
    return np.asarray(np.linalg.solve(weighted @ to_points.T, weighted).T)


@functools.cache
def reference(dim: int, order: int) -> Reference:
    shape, space = modepy.Simplex(dim), modepy.PN(dim, order)
    basis, unit_nodes = _basis(dim, order)
    nodes = _barycentric(unit_nodes)

    points, weights = _quadrature(dim, 2 * order + 2)
    to_points = interpolation(order, points)
    mass = (to_points * weights) @ to_points.T
    inverse = np.linalg.inv(mass)
    stiffness = np.stack(
        [mass @ (2 * d) @ inverse for d in modepy.diff_matrices(basis, unit_nodes)]
    )

    samples, sample_weights = _quadrature(dim, 2 * order)
    to_samples = interpolation(order, samples)
    sampling = to_samples, (to_samples * sample_weights).T @ inverse

    face_nodes, lifts = [], []
    face_points, face_weights = _quadrature(dim - 1, 2 * order)
    for face in range(dim + 1):
        on_face = np.flatnonzero(np.abs(nodes[:, face]) < 1e-10)
        on_face = on_face[np.lexsort(np.delete(nodes[on_face], face, 1).round(8).T)]
        values = interpolation(order, np.insert(face_points, face, 0.0, 1))
        face_nodes.append(on_face)
        lifts.append((values[on_face] * face_weights) @ values.T @ inverse)
    to_face = interpolation(order, np.insert(face_points, 0, 0.0, 1))[face_nodes[0]]
    face_sampling = to_face, projection(to_face, face_weights)
    cells = np.array(modepy.submesh_for_shape(shape, modepy.node_tuples_for_space(space)))
    own = nodes[face_nodes[0], 1:]
    twisted = [abs(own[:, None] - own[:, twist]).sum(2).argmin(1) for twist in twists(dim)]
    faces = np.stack(face_nodes), np.stack(twisted), np.concatenate(lifts)
    return Reference(
        nodes, mass, stiffness, *sampling, *faces, *face_sampling, cells, weights, to_points, points
    )
