"""The connectivity of triangle meshes. `faces` is [faces, 3], the vertex numbers of the corners."""

import numpy as np

from meshfuse.arrays import Integers


def sides(faces: Integers) -> Integers:
    """[faces, 3, 2]: ab, bc and ca of each face."""
    return np.stack([faces, np.roll(faces, -1, axis=1)], axis=-1)


def subdivide(faces: Integers, vertices: int) -> tuple[Integers, Integers]:
    """Cut each face in four. Returns the ends [new, 2] of each new vertex's side, and the faces.

    New vertices are numbered from `vertices`, as the faces first meet their sides.
    """
    pairs = np.sort(sides(faces).reshape(-1, 2), axis=1)
    ends, first, which = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    met = np.argsort(first)
    ab, bc, ca = (vertices + np.argsort(met)[which.ravel()]).reshape(-1, 3).T
    a, b, c = faces.T
    finer = np.stack([a, ab, ca, ab, b, bc, ca, bc, c, ab, bc, ca], axis=1)
    return ends[met], finer.reshape(-1, 3)
