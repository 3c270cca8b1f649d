"""GraphCast's refined icosahedron, with its numbering and its rounding."""

from typing import NamedTuple

import numpy as np

from meshfuse.arrays import Integers, Singles
from meshfuse.triangles import sides, subdivide

# Anticlockwise from outside.
_FACES = (
    *((0, 1, 2), (0, 6, 1), (8, 0, 2), (8, 4, 0), (3, 8, 2)),
    *((3, 2, 7), (7, 2, 1), (0, 4, 6), (4, 11, 6), (6, 11, 5)),
    *((1, 5, 7), (4, 10, 11), (4, 8, 10), (10, 8, 3), (10, 3, 9)),
    *((11, 10, 9), (11, 9, 5), (5, 9, 7), (9, 3, 7), (1, 6, 5)),
)


class Mesh(NamedTuple):
    vertices: Singles  # [10 * 4^level + 2, 3]
    levels: list[Integers]  # the faces of each level, coarsest first

    @property
    def faces(self) -> Integers:
        return self.levels[-1]

    def edges(self, multimesh: bool) -> Integers:
        """Senders and receivers, [2, edges]: each direction once."""
        faces = np.concatenate(self.levels) if multimesh else self.faces
        return sides(faces).transpose(2, 1, 0).reshape(2, -1)

    def longest_edge(self) -> np.float32:
        senders, receivers = self.vertices[self.edges(multimesh=False)]
        return np.linalg.norm(senders - receivers, axis=-1).max()


def _icosahedron() -> Singles:
    golden = (1 + 5**0.5) / 2
    corners = [
        np.roll([short, long, 0], turn)
        for short in (1, -1)
        for long in (golden, -golden)
        for turn in range(3)
    ]
    unit = np.array(corners, np.float32).astype(np.float64) / np.hypot(1, golden)
    x, y, z = unit.astype(np.float32).astype(np.float64).T
    tilt = np.pi / 2 - np.arcsin(golden / 3**0.5)  # puts each pole over the middle of a face
    cos, sin = np.cos(tilt), np.sin(tilt)
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=-1).astype(np.float32)


def build_mesh(level: int) -> Mesh:
    vertices, levels = _icosahedron(), [np.array(_FACES, np.int64)]
    for _ in range(level):
        ends, faces = subdivide(levels[-1], len(vertices))
        middles = vertices[ends].mean(axis=1)
        squares = np.square(middles).sum(axis=1, dtype=np.float64, keepdims=True)
        vertices = np.concatenate([vertices, middles / np.sqrt(squares.astype(np.float32))])
        levels.append(faces)
    return Mesh(vertices, levels)
