"""Measures of straight-sided simplices, given by their corners [count, dim + 1, dim]."""

import math

import numpy as np
from scipy.spatial import KDTree

from meshfuse.arrays import Doubles, Integers

# A point this far outside a simplex, as a share of the simplex's height, still touches it.
TOUCHING = 1e-5
_PAIRS_AT_ONCE = 1 << 18


def signed_volumes(corners: Doubles) -> Doubles:
    edges = corners[:, 1:] - corners[:, :1]
    volumes: Doubles = np.linalg.det(edges) / math.factorial(corners.shape[2])
    return volumes


def barycentric_gradients(corners: Doubles) -> Doubles:
    """[dim + 1, dim, count]. Gradient v points from the face opposite corner v to that corner."""
    gradients = np.linalg.inv(corners[:, 1:] - corners[:, :1]).transpose(2, 1, 0)
    return np.concatenate([-gradients.sum(0, keepdims=True), gradients])


def point_within(faces: Doubles) -> Doubles:
    """A point of each face [count, dim, dim]. It is off the centre, where a hanging node may be."""
    weights = np.sqrt([2.0, 3.0, 5.0][: faces.shape[1]])
    return np.einsum("v,fvd->fd", weights / weights.sum(), faces)


def locate(points: Doubles, corners: Doubles) -> tuple[Integers, Integers, Doubles]:
    """Each pair of a point and a simplex that it touches, with its barycentric coordinates."""
    tree, centres = KDTree(points), corners.mean(1)
    reach = np.zeros(len(corners))
    for corner in corners.transpose(1, 0, 2):
        reach = np.maximum(reach, 1.001 * np.linalg.norm(corner - centres, axis=1))
    counts = tree.query_ball_point(centres, reach, return_length=True)
    near = np.flatnonzero(counts)
    found = [(near[:0], near[:0], np.empty((0, corners.shape[1])))]
    # A long thin simplex is near many points, so the candidates are tested in batches.
    ends = np.flatnonzero(np.diff(counts[near].cumsum() // _PAIRS_AT_ONCE)) + 1
    for batch in filter(len, np.split(near, ends)):
        candidates = np.concatenate(tree.query_ball_point(centres[batch], reach[batch]))
        own = np.repeat(np.arange(len(batch)), counts[batch])
        gradients = barycentric_gradients(corners[batch]).transpose(2, 0, 1)[own]
        offsets = points[candidates] - centres[batch[own]]
        coordinates = np.einsum("pvd,pd->pv", gradients, offsets) + 1 / corners.shape[1]
        is_inside = coordinates.min(1) >= -TOUCHING
        found.append((candidates[is_inside], batch[own[is_inside]], coordinates[is_inside]))
    which, simplices, coordinates = map(np.concatenate, zip(*found, strict=True))
    return which, simplices, coordinates
