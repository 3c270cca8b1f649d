"""Meshes of triangles or tetrahedra, straight or curved, and how their faces meet."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.curves import Curves, find_curves, raised
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.geometry import (
    TOUCHING,
    barycentric_gradients,
    locate,
    point_within,
    signed_volumes,
)
from meshfuse.dg.shapes import shape_orders

MAX_ELEMENTS = 20_000_000
_FLATTEST = 1e-12  # an element's volume, over that of a cube on its longest edge
_WIDEST_GAP = 1e-8  # between the two sides of a curved face, as a share of its size


def row_labels(rows: Integers) -> Integers:
    """A number for each row, equal for equal rows."""
    order = np.lexsort(rows.T)
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    labels = np.empty(len(rows), np.int64)
    labels[order] = is_new.cumsum() - 1
    return labels


class Mesh:
    """`vertices` [count, dim] and `elements` [count, dim + 1], in either orientation.

    Elements of a higher order list all their nodes, in Gmsh's order, and may then be curved.
    `boundaries` gives, for each name, faces [count, dim] by their vertices. A face may have several
    names, and may lie inside the mesh. Each array in `periodic` pairs the vertices of two periodic
    sides, as [count, 2]. `name` is what messages call the mesh.
    """

    def __init__(
        self,
        vertices: ArrayLike,
        elements: ArrayLike,
        boundaries: Mapping[str, ArrayLike] | None = None,
        *,
        periodic: Iterable[ArrayLike] = (),
        name: str = "the mesh",
    ) -> None:
        self.name = name
        self.vertices: Doubles = np.array(vertices, np.float64)
        if self.vertices.ndim != 2 or self.vertices.shape[1] not in (2, 3):
            raise InputError(f"vertices must be [count, 2 or 3], got {self.vertices.shape}")
        self.dim: int = self.vertices.shape[1]
        width = np.atleast_2d(elements).shape[-1]
        width = width if width in shape_orders(self.dim) else self.dim + 1
        given = self._rows(elements, width, "element")
        require_size(len(given))
        # In ascending order, the two sides of a face list its vertices, and so its nodes, alike.
        self.elements: Integers = np.sort(given[:, : self.dim + 1], 1)
        self.periodic = [self._rows(pairs, 2, "periodic pair") for pairs in periodic]
        groups = {
            group: self._rows(faces, self.dim, f"{group!r}: face")
            for group, faces in (boundaries or {}).items()
        }
        volumes = self._signed_volumes()
        self.volumes: Doubles = np.abs(volumes)
        # Faces are given by their slots, as in `topology`. An inner face has one for each side.
        self.named: dict[str, Integers] = {}
        self.strays: dict[str, Integers] = {}  # the vertices of named faces that no element has
        self.across = self._connect(groups)  # for each face the one across it, or -1
        self.curves = find_curves(self.vertices, given)  # None if all elements are straight
        if self.curves is not None:
            self._check_curves(self.curves)
            self.volumes[self.curves.elements] *= self.curves.relative_volumes()
        self._refuse_folds(volumes)
        self.seams = self._find_seams()  # [count, 2]: outer faces that lie against each other
        if len(self.seams):  # conditions decide about those that are named or periodic
            paired = np.concatenate([np.empty((0, 2), np.int64), *self.periodic])
            meant = np.concatenate([self.faces_among(paired), *self.named.values()])
            self.refuse_seams(self.seams[~np.isin(self.seams, meant).any(1)])

    def _rows(self, values: ArrayLike, width: int, kind: str) -> Integers:
        """Rows of vertex numbers, checked. A single row may be given alone."""
        rows = np.atleast_2d(values)
        if not rows.size:
            return np.empty((0, width), np.int64)
        if rows.ndim != 2 or rows.shape[1] != width or rows.dtype.kind not in "iu":
            raise InputError(f"{kind}s must be integers [count, {width}], got {rows.shape}")
        if (is_absent := ((rows < 0) | (rows >= len(self.vertices))).any(1)).any():
            at = int(is_absent.argmax())
            raise InputError(f"{kind} {at} has a vertex that does not exist: {rows[at].tolist()}")
        return rows.astype(np.int64)

    @property
    def boundary_names(self) -> list[str]:
        """Of the groups that have outer faces."""
        return [name for name, slots in self.named.items() if (self.across[slots] < 0).any()]

    def corners(self) -> Doubles:
        return self.vertices[self.elements]

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        """The lowest corner and the sides."""
        corners = self.corners().reshape(-1, self.dim)
        return corners.min(0).tolist(), (corners.max(0) - corners.min(0)).tolist()

    def _signed_volumes(self) -> Doubles:
        corners = self.corners()
        with np.errstate(all="ignore"):
            volumes = signed_volumes(corners)
            longest = np.linalg.norm(corners[:, 1:] - corners[:, :1], axis=2).max(1)
            is_sound = np.abs(volumes) > _FLATTEST * longest**self.dim
        if not is_sound.all():
            at = int(is_sound.argmin())
            where = ", ".join(map(place, corners[at]))
            raise InputError(
                f"in {self.name}, element {at} is degenerate: its corners are {where}; "
                "mesh that region again"
            )
        return volumes

    @property
    def _face_corners(self) -> Integers:
        """[dim + 1, dim]. Face f of an element is the one opposite its vertex f."""
        return np.array([np.delete(np.arange(self.dim + 1), face) for face in range(self.dim + 1)])

    def _faces(self) -> Integers:
        """[elements * (dim + 1), dim]"""
        return self.elements[:, self._face_corners].reshape(-1, self.dim)

    def face_vertices(self, slots: Integers) -> Integers:
        elements, faces = np.divmod(slots, self.dim + 1)
        vertices: Integers = self.elements[elements[:, None], self._face_corners[faces]]
        return vertices

    def face_corners(self, slots: Integers) -> Doubles:
        return self.vertices[self.face_vertices(slots)]

    def faces_among(self, vertices: Integers) -> Integers:
        """The slots of the faces that have no other vertices than these."""
        return np.flatnonzero(np.isin(self._faces(), vertices).all(1))

    def normals(self, slots: Integers) -> Doubles:
        """[faces, dim]: outward, and of length one."""
        elements, faces = np.divmod(slots, self.dim + 1)
        gradients = barycentric_gradients(self.vertices[self.elements[elements]])
        inward = gradients[faces, :, np.arange(len(slots))]
        normals: Doubles = -inward / np.linalg.norm(inward, axis=1, keepdims=True)
        return normals

    def position(self, slots: Integers) -> str:
        """The centre of the first of these faces, for a message."""
        return place(self.face_corners(slots[:1])[0].mean(0))

    def _connect(self, groups: Mapping[str, Integers]) -> Integers:
        """Find the faces of each group, and return the face across each."""
        faces = self._faces()
        labels = row_labels(
            np.concatenate([faces, *(np.sort(rows, 1) for rows in groups.values())])
        )
        own, *of_names = np.split(labels, np.cumsum([len(faces), *map(len, groups.values())])[:-1])
        order = np.argsort(own, kind="stable")
        if (crowded := np.flatnonzero(own[order[2:]] == own[order[:-2]])).size:
            raise InputError(
                f"in {self.name}, more than two elements share the face at "
                f"{self.position(order[crowded])}; remove the elements that overlap there"
            )
        pairs = np.flatnonzero(own[order[1:]] == own[order[:-1]])
        across = np.full(len(faces), -1)
        across[order[pairs]], across[order[pairs + 1]] = order[pairs + 1], order[pairs]
        holders = np.full(len(labels), -1)  # for each label, one of the slots that have it
        holders[own] = np.arange(len(own))
        for (name, rows), wanted in zip(groups.items(), of_names, strict=True):
            found = holders[wanted][holders[wanted] >= 0]
            both = np.union1d(found, across[found])
            self.named[name], self.strays[name] = both[both >= 0], rows[holders[wanted] < 0]
        return across

    def _check_curves(self, curves: Curves) -> None:
        """Refuse an element that turns inside out, and a face that its two elements bend apart."""
        if tangle := curves.first_tangle():
            raise InputError(
                f"in {self.name}, the curved element {tangle[0]} is tangled: its Jacobian is not "
                f"positive at {place(tangle[1])}; refine the mesh there, or have Gmsh untangle it "
                "with `Mesh.HighOrderOptimize = 2`"
            )
        slots = curves.face_slots()
        slots = slots[self.across[slots] >= 0]
        gaps = np.abs(curves.face_bends(slots) - curves.face_bends(self.across[slots])).max((1, 2))
        if len(apart := slots[gaps > _WIDEST_GAP * np.ptp(self.face_corners(slots), 1).max(1)]):
            raise InputError(
                f"in {self.name}, the two elements of the face at {self.position(apart)} give it "
                "different curves; have them share the face's nodes, as `Coherence Mesh` does in "
                "Gmsh"
            )

    def _refuse_folds(self, volumes: Doubles) -> None:
        """The two elements of a face must lie on its two sides.

        Both list the face's vertices alike, so the side follows from an element's orientation and
        from the number of swaps that bring its remaining vertex to the front.
        """
        sides = ((volumes > 0)[:, None] ^ (np.arange(self.dim + 1) % 2 == 1)).ravel()
        if (folded := np.flatnonzero((self.across >= 0) & (sides == sides[self.across]))).size:
            raise InputError(
                f"{self.name} is folded: both elements of the face at {self.position(folded)} lie "
                "on the same side of it; move the vertices there back, or mesh that region again"
            )

    def _find_seams(self) -> Integers:
        """Look for other elements at a point of each outer face, and refuse those that overlap."""
        sides, outer = self.dim + 1, np.flatnonzero(self.across < 0)
        which, elements, coordinates = locate(
            point_within(self.face_corners(outer)), self.corners()
        )
        is_other = outer[which] // sides != elements
        slots, elements, coordinates = (
            outer[which][is_other],
            elements[is_other],
            coordinates[is_other],
        )
        # The point is on a seam if it lies in an outer face of the other element that faces it.
        at, faces = np.nonzero(coordinates <= TOUCHING)
        others = elements[at] * sides + faces
        is_opposed = np.einsum("fd,fd->f", self.normals(slots[at]), self.normals(others)) < -0.99
        seams = np.column_stack([slots[at], others])[is_opposed & (self.across[others] < 0)]
        if (covered := np.setdiff1d(slots, seams[:, 0])).size:
            raise InputError(
                f"in {self.name}, elements overlap at the face at {self.position(covered)}; "
                "cut the parts apart and merge what they share, as `BooleanFragments` does in Gmsh"
            )
        return seams

    def refuse_seams(self, seams: Integers) -> None:
        if len(seams):
            raise InputError(
                f"in {self.name}, two faces coincide at {self.position(seams[:, 0])} but do not "
                "share their vertices, so no flow would pass; merge the parts, as "
                "`BooleanFragments` or `Coherence` does in Gmsh, or if a thin wall is meant, put "
                "both faces in a group and give it a condition"
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        arrays = [self.vertices.astype("<f8"), self.elements.astype("<i8")]
        if self.curves is not None:
            arrays.append(self.curves.elements.astype("<i8"))  # their nodes are among the vertices
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def mapped(mesh: Mesh, order: int, motion: Callable[[Doubles], Doubles]) -> Mesh:
    """A straight mesh with elements of that order, and its nodes [count, dim] moved by `motion`."""
    vertices, elements = raised(mesh.vertices, mesh.elements, order)
    faces = {name: mesh.face_vertices(slots) for name, slots in mesh.named.items()}
    return Mesh(motion(vertices), elements, faces, periodic=mesh.periodic, name=mesh.name)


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
