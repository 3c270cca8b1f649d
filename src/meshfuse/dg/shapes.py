"""The polynomials that give a curved element its shape, on Gmsh's equally spaced nodes.

A node is named by its *steps*: its barycentric coordinates times the element's order.
"""

import functools
import math

import modepy
import numpy as np
from scipy.special import roots_jacobi

from meshfuse.arrays import Doubles, Integers

MAX_SHAPE_ORDER = 10  # the highest that Gmsh has a type of element for
# Gmsh's edges and faces of a tetrahedron, by their corners. A triangle has the first three edges.
_EDGES = ((0, 1), (1, 2), (2, 0), (3, 0), (3, 2), (3, 1))
_FACES = ((0, 2, 1), (0, 1, 3), (0, 3, 2), (3, 1, 2))


def shape_orders(dim: int) -> dict[int, int]:
    """The order of a triangle or tetrahedron, by its number of nodes."""
    return {math.comb(order + dim, dim): order for order in range(1, MAX_SHAPE_ORDER + 1)}


@functools.cache
def node_steps(dim: int, order: int) -> Integers:
    """[nodes, dim + 1], in Gmsh's order: corners, edges, faces, and then the inside.

    The nodes inside a face or an element are those of a smaller one, in the same order.
    """
    unit = np.eye(dim + 1, dtype=np.int64)
    if order <= 0:
        return np.zeros((int(order == 0), dim + 1), np.int64)
    along = np.arange(1, order)[:, None]
    edges = [(order - along) * unit[a] + along * unit[b] for a, b in _EDGES[: 3 * (dim - 1)]]
    faces = [(node_steps(2, order - 3) + 1) @ unit[list(face)] for face in _FACES if dim == 3]
    return np.concatenate([order * unit, *edges, *faces, node_steps(dim, order - dim - 1) + 1])


def find_nodes(steps: Integers, order: int) -> Integers:
    """The numbers of the nodes that have these steps [..., dim + 1]."""
    known = node_steps(steps.shape[-1] - 1, order)
    digits = (order + 1) ** np.arange(steps.shape[-1])
    numbers = np.zeros((order + 1) * digits[-1], np.int64)
    numbers[known @ digits] = np.arange(len(known))
    return numbers[steps @ digits]


@functools.cache
def _basis(dim: int, order: int) -> tuple[modepy.Basis, Doubles, Doubles]:
    """modepy's basis, the nodes in its coordinates, and derivatives [dim, nodes, nodes]."""
    basis = modepy.orthonormal_basis_for_space(modepy.PN(dim, order), modepy.Simplex(dim))
    nodes = 2 * node_steps(dim, order).T[1:] / order - 1
    return basis, nodes, 2 * np.stack(modepy.diff_matrices(basis, nodes))


def shape_functions(order: int, points: Doubles) -> Doubles:
    """[points, nodes], at barycentric points [points, dim + 1]."""
    basis, nodes, _ = _basis(points.shape[1] - 1, order)
    return np.asarray(modepy.resampling_matrix(basis.functions, 2 * points.T[1:] - 1, nodes))


def shape_derivatives(order: int, points: Doubles) -> Doubles:
    """[dim, points, nodes], along the barycentric coordinates 1 to dim."""
    return shape_functions(order, points) @ _basis(points.shape[1] - 1, order)[2]


@functools.cache
def exact_quadrature(dim: int, degree: int) -> tuple[Doubles, Doubles]:
    """Barycentric points, and weights that add up to one: Stroud's conical product.

    modepy's tables end at degree 15 for tetrahedra, and its rules beyond lose digits.
    """
    points, weights = np.ones((1, 1)), np.ones(1)
    for axis in range(dim):
        roots, own = roots_jacobi(degree // 2 + 1, axis, 0)
        heights = np.repeat((roots + 1) / 2, len(points))[:, None]
        points = np.hstack([(1 - heights) * np.tile(points, (len(roots), 1)), heights])
        weights = np.outer(own / own.sum(), weights).ravel()
    return points, weights
