"""Meshes of straight-sided triangles or tetrahedra, and how their faces meet."""

import functools
import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.errors import InputError, place

MAX_ELEMENTS = 20_000_000
_FLATTEST = 1e-12  # an element's volume, over that of a cube on its longest edge


def _labels(rows: Integers) -> Integers:
    """A number for each row, equal for equal rows."""
    order = np.lexsort(rows.T)
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    labels = np.empty(len(rows), np.int64)
    labels[order] = is_new.cumsum() - 1
    return labels


def simplex_volumes(corners: Doubles) -> Doubles:
    edges = corners[:, 1:] - corners[:, :1]
    volumes: Doubles = np.abs(np.linalg.det(edges)) / math.factorial(corners.shape[2])
    return volumes


class Mesh:
    """`vertices` [count, dim] and `elements` [count, dim + 1], in either orientation.

    `boundaries` gives, for each name, faces [count, dim] by their vertices. Those inside the
    mesh are ignored, and a face with two names takes the first.
    """

    def __init__(
        self,
        vertices: ArrayLike,
        elements: ArrayLike,
        boundaries: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.vertices: Doubles = np.array(vertices, np.float64)
        given = np.asarray(elements)
        if self.vertices.ndim != 2 or self.vertices.shape[1] not in (2, 3):
            raise InputError(f"vertices must be [count, 2 or 3], got {self.vertices.shape}")
        self.dim: int = self.vertices.shape[1]
        if given.ndim != 2 or given.shape[1] != self.dim + 1 or given.dtype.kind not in "iu":
            raise InputError(
                f"elements must be integers [count, {self.dim + 1}], got {given.shape}"
            )
        require_size(len(given))
        if given.min() < 0 or given.max() >= len(self.vertices):
            at = int(((given < 0) | (given >= len(self.vertices))).any(1).argmax())
            raise InputError(f"element {at} has a vertex that does not exist: {given[at].tolist()}")
        # In ascending order, the two sides of a face list its vertices, and so its nodes, alike.
        self.elements: Integers = np.sort(given.astype(np.int64), 1)
        self.volumes = self._volumes()
        self.across, self.named = self._connect(boundaries or {})

    @property
    def boundary_names(self) -> list[str]:
        return list(self.named)

    def corners(self) -> Doubles:
        return self.vertices[self.elements]

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        """The lowest corner and the sides."""
        corners = self.corners().reshape(-1, self.dim)
        return corners.min(0).tolist(), (corners.max(0) - corners.min(0)).tolist()

    def _volumes(self) -> Doubles:
        corners = self.corners()
        edges = corners[:, 1:] - corners[:, :1]
        with np.errstate(invalid="ignore"):
            volumes = simplex_volumes(corners)
            is_sound = volumes > _FLATTEST * np.linalg.norm(edges, axis=2).max(1) ** self.dim
        if not is_sound.all():
            at = int(is_sound.argmin())
            where = ", ".join(map(place, corners[at]))
            raise InputError(f"element {at} is degenerate: its corners are {where}")
        return volumes

    def _faces(self) -> Integers:
        """[elements * (dim + 1), dim]. Face f of an element is the one opposite its vertex f."""
        kept = [[v for v in range(self.dim + 1) if v != face] for face in range(self.dim + 1)]
        return self.elements[:, kept].reshape(-1, self.dim)

    def face_corners(self, faces: Any) -> Doubles:
        corners: Doubles = self.vertices[self._faces()[faces]]
        return corners

    def _connect(self, boundaries: Mapping[str, ArrayLike]) -> tuple[Integers, dict[str, Integers]]:
        """For each face the one across it, or -1; and the boundary faces of each name."""
        faces = self._faces()
        tagged = [np.asarray(rows, np.int64).reshape(-1, self.dim) for rows in boundaries.values()]
        labels = _labels(np.concatenate([faces, *(np.sort(rows, 1) for rows in tagged)]))
        own, *of_names = np.split(labels, np.cumsum([len(faces), *map(len, tagged)])[:-1])
        order = np.argsort(own, kind="stable")
        if (crowded := np.flatnonzero(own[order[2:]] == own[order[:-2]])).size:
            where = place(self.face_corners(order[crowded[0]]).mean(0))
            raise InputError(f"more than two elements share the face at {where}")
        pairs = np.flatnonzero(own[order[1:]] == own[order[:-1]])
        across = np.full(len(faces), -1)
        across[order[pairs]], across[order[pairs + 1]] = order[pairs + 1], order[pairs]
        is_free, named = across < 0, {}
        for name, wanted in zip(boundaries, of_names, strict=True):
            if (found := np.flatnonzero(is_free & np.isin(own, wanted))).size:
                named[name], is_free[found] = found, False
        return across, named

    @functools.cached_property
    def fingerprint(self) -> str:
        arrays = self.vertices.astype("<f8"), self.elements.astype("<i8")
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def require_size(elements: int) -> None:
    if not 0 < elements <= MAX_ELEMENTS:
        raise InputError(f"a mesh must have from 1 to {MAX_ELEMENTS:,} elements, not {elements:,}")


def require_box(cells: int, dim: int) -> None:
    if dim not in (2, 3) or not isinstance(cells, int) or cells < 1:
        raise InputError(
            f"a box has 2 or 3 dimensions and at least one cell, got {dim} and {cells}"
        )


def box(cells: int, dim: int) -> Mesh:
    """The unit square or cube with `cells` a side, each cut into 2 triangles or 6 tetrahedra.

    Its sides are named "x0", "x1", "y0" and so on.
    """
    require_box(cells, dim)
    require_size(math.factorial(dim) * cells**dim)
    points = np.indices((cells + 1,) * dim).reshape(dim, -1).T
    steps = (cells + 1) ** np.arange(dim)[::-1]
    origins = np.flatnonzero((points < cells).all(1))
    paths = np.array([np.cumsum([0, *order]) for order in itertools.permutations(steps)])
    elements = (origins[:, None, None] + paths).reshape(-1, dim + 1)
    sides = {}
    for axis, end in itertools.product(range(dim), (0, 1)):
        on_side = (points[:, axis] == end * cells)[elements]
        touches = on_side.sum(1) == dim
        sides[f"{'xyz'[axis]}{end}"] = elements[touches][on_side[touches]].reshape(-1, dim)
    return Mesh(points / cells, elements, sides)
