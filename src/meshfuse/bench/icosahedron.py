"""A refined icosahedron with the edges of every level: the graph of a GraphCast processor."""

import functools
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Mesh(NamedTuple):
    vertices: NDArray[np.float64]  # [nodes, 3], on the unit sphere
    senders: Integers
    receivers: Integers  # ascending


def _sides(faces: Integers) -> Integers:
    """[3 * faces, 2]: ab, bc and ca of each face."""
    return np.stack([faces, np.roll(faces, -1, axis=1)], axis=-1).reshape(-1, 2)


def _normalised(points: NDArray[np.float64]) -> NDArray[np.float64]:
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _refine(vertices: NDArray[np.float64], faces: Integers) -> tuple[NDArray[np.float64], Integers]:
    """Cut each face in four. New vertices are numbered as the faces first meet their sides."""
    sides, first, which = np.unique(
        np.sort(_sides(faces), axis=1), axis=0, return_index=True, return_inverse=True
    )
    met = np.argsort(first)
    ab, bc, ca = (len(vertices) + np.argsort(met)[which.ravel()]).reshape(-1, 3).T
    a, b, c = faces.T
    finer = np.stack([a, ab, ca, ab, b, bc, ca, bc, c, ab, bc, ca], axis=1).reshape(-1, 3)
    return np.concatenate([vertices, _normalised(vertices[sides[met]].sum(axis=1))]), finer


@functools.cache
def multimesh(level: int) -> Mesh:
    """10 * 4^level + 2 nodes and 20 * (4^(level + 1) - 1) directed edges."""
    golden = (1 + 5**0.5) / 2
    corners = [(0.0, short, long) for short in (1, -1) for long in (golden, -golden)]
    vertices = _normalised(np.concatenate([np.roll(corners, turn, axis=1) for turn in range(3)]))
    adjacent = vertices @ vertices.T > 0.4
    faces = np.array([f for f in combinations(range(12), 3) if adjacent[np.ix_(f, f)].all()])
    sides = [_sides(faces)]
    for _ in range(level):
        vertices, faces = _refine(vertices, faces)
        sides.append(_sides(faces))
    pairs = np.concatenate(sides)
    receivers, senders = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0).T
    return Mesh(vertices, senders.copy(), receivers.copy())
