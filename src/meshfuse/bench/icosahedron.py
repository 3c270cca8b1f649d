"""A refined icosahedron with the edges of every level: the graph of a GraphCast processor."""

import functools
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshfuse.arrays import Integers
from meshfuse.triangles import sides, subdivide


class Mesh(NamedTuple):
    vertices: NDArray[np.float64]  # [nodes, 3], on the unit sphere
    senders: Integers
    receivers: Integers  # ascending


def _normalised(points: NDArray[np.float64]) -> NDArray[np.float64]:
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@functools.cache
def multimesh(level: int) -> Mesh:
    """10 * 4^level + 2 nodes and 20 * (4^(level + 1) - 1) directed edges."""
    golden = (1 + 5**0.5) / 2
    corners = [(0.0, short, long) for short in (1, -1) for long in (golden, -golden)]
    vertices = _normalised(np.concatenate([np.roll(corners, turn, axis=1) for turn in range(3)]))
    adjacent = vertices @ vertices.T > 0.4
    faces = np.array([f for f in combinations(range(12), 3) if adjacent[np.ix_(f, f)].all()])
    levels = [faces]
    for _ in range(level):
        ends, faces = subdivide(faces, len(vertices))
        vertices = np.concatenate([vertices, _normalised(vertices[ends].sum(axis=1))])
        levels.append(faces)
    pairs = sides(np.concatenate(levels)).reshape(-1, 2)
    receivers, senders = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0).T
    return Mesh(vertices, senders.copy(), receivers.copy())
