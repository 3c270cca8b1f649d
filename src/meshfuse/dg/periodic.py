"""Pairing the faces of periodic sides: by a translation, or by a mesh's own pairs of vertices."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import KDTree

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.geometry import locate, point_within
from meshfuse.dg.mesh import Mesh, row_labels
from meshfuse.dg.topology import twists

# How far a vertex may lie from its partner's image, as a share of the face's size. Partners that a
# file lists are certain, so they may be as far apart as rounded coordinates put them.
_FOUND_GAP, _LISTED_GAP = 1e-6, 1e-3


class Pairing(NamedTuple):
    """Faces, by their slots, and the face that each is joined to."""

    slots: Integers
    others: Integers
    vertices: Integers  # [faces, dim]: for each vertex of a face, its place in the other face
    rotation: Doubles | None = None  # turns a vector at the other face into one at this face

    def reversed(self) -> "Pairing":
        rotation = None if self.rotation is None else self.rotation.T
        return Pairing(self.others, self.slots, self.vertices.argsort(1), rotation)

    def only(self, kept: Integers) -> "Pairing":
        return Pairing(self.slots[kept], self.others[kept], self.vertices[kept], self.rotation)

    @property
    def twists(self) -> Integers:
        is_same = self.vertices[:, None] == twists(self.vertices.shape[1])
        numbers: Integers = is_same.all(2).argmax(1)
        return numbers


def _face_each_other(mesh: Mesh, slots: Integers, others: Integers) -> np.ndarray:
    return np.einsum("fd,fd->f", mesh.normals(slots), mesh.normals(others)) < 0


def by_translation(mesh: Mesh, slots: Integers, others: Integers) -> tuple[Pairing, Integers]:
    """The pairing that moves one side onto the other, and the faces that it does not fit."""
    own, theirs = mesh.face_corners(slots), mesh.face_corners(others)
    shifted = own + (theirs.mean((0, 1)) - own.mean((0, 1)))
    _, partners = KDTree(theirs.mean(1)).query(shifted.mean(1))
    turned = theirs[partners][:, twists(mesh.dim)]  # [faces, twists, vertices, dim]
    gaps = np.linalg.norm(turned - shifted[:, None], axis=-1).max(2)
    fits = gaps.min(1) < _FOUND_GAP * np.ptp(shifted, 1).max(1)
    fits &= _face_each_other(mesh, slots, others[partners])
    misfits = np.concatenate([slots[~fits], np.setdiff1d(others, others[partners])])
    return Pairing(slots, others[partners], twists(mesh.dim)[gaps.argmin(1)]), misfits


def _with_motion(mesh: Mesh, pairing: Pairing) -> Pairing | None:
    """The pairing with the rotation that joins its sides; None if no rigid motion does."""
    own = mesh.face_corners(pairing.slots)
    theirs = np.take_along_axis(mesh.face_corners(pairing.others), pairing.vertices[..., None], 1)
    sizes = np.ptp(own, 1).max(1)[:, None]

    def coincide(left: Doubles, right: Doubles) -> bool:
        gaps = np.linalg.norm(left - left.mean((0, 1)) - right + right.mean((0, 1)), axis=2)
        return bool((gaps < _LISTED_GAP * sizes).all())

    if coincide(own, theirs):
        # No flow passes between faces that look the same way. One was only meshed like the other.
        return pairing.only(np.flatnonzero(_face_each_other(mesh, pairing.slots, pairing.others)))
    # What lies just outside one side must lie just inside the other. That fixes the rotation of a
    # flat side, whose own points would allow a reflection too.
    beyond = own.mean(1) + sizes * mesh.normals(pairing.slots)
    within = theirs.mean(1) - sizes * mesh.normals(pairing.others)
    own, theirs = (np.concatenate([a, b[:, None]], 1) for a, b in ((own, beyond), (theirs, within)))
    centred = [(points - points.mean((0, 1))).reshape(-1, mesh.dim) for points in (theirs, own)]
    rotation = orthogonal_procrustes(*centred)[0].T
    if np.linalg.det(rotation) > 0 and coincide(own, theirs @ rotation.T):
        return pairing._replace(rotation=rotation)
    return None


def unlike_curves(mesh: Mesh, pairing: Pairing) -> Integers:
    """The faces that are curved otherwise than their partners, though their vertices match."""
    if mesh.curves is None:
        return pairing.slots[:0]
    theirs = mesh.curves.face_bends(pairing.others, pairing.vertices)
    theirs = theirs if pairing.rotation is None else theirs @ pairing.rotation.T
    gaps = np.abs(mesh.curves.face_bends(pairing.slots) - theirs).max((1, 2))
    return pairing.slots[gaps > _LISTED_GAP * np.ptp(mesh.face_corners(pairing.slots), 1).max(1)]


def by_vertices(mesh: Mesh) -> tuple[list[Pairing], Integers]:
    """The pairings of the mesh's `periodic` vertices, and the outer faces that they do not fit."""
    pairings, misfits = [], [np.empty(0, np.int64)]
    if not mesh.periodic:
        return [], misfits[0]
    slots = mesh.faces_among(np.concatenate(mesh.periodic))
    faces, is_outer = mesh.face_vertices(slots), mesh.across[slots] < 0
    strays, images_of_strays = [], []
    for pairs in mesh.periodic:
        pairs = pairs[pairs[:, 0].argsort()]
        copies, masters = (np.flatnonzero(np.isin(faces, side).all(1)) for side in pairs.T)
        images = pairs[np.searchsorted(pairs[:, 0], faces[copies]), 1]
        labels = row_labels(np.concatenate([np.sort(images, 1), faces[masters]]))
        holders = np.full(len(labels), -1)
        holders[labels[len(copies) :]] = masters
        partners = holders[labels[: len(copies)]]

        is_stray = (partners < 0) & is_outer[copies]
        strays.append(slots[copies[is_stray]])
        images_of_strays.append(images[is_stray])
        is_paired = (partners >= 0) & (partners != copies)
        ends = np.stack([copies, partners])[:, is_paired]
        is_joined = is_outer[ends].all(0)
        misfits.append(slots[ends[is_outer[ends] & ~is_joined]])  # these are tied to inner faces
        if is_joined.any():
            own, others = slots[ends[:, is_joined]]
            vertices = images[is_paired][is_joined].argsort(1).argsort(1)
            if (pairing := _with_motion(mesh, Pairing(own, others, vertices))) is None:
                misfits += [own, others]
            else:
                pairings.append(pairing)
    # A face whose image lies in the mesh but is no face of it has been meshed unlike its partner.
    # An image outside is that of a face of another side, with its vertices on this side's rim.
    if len(lost := np.concatenate(images_of_strays)):
        inside, _, _ = locate(point_within(mesh.vertices[lost]), mesh.corners())
        misfits.append(np.concatenate(strays)[inside])
    return pairings, np.concatenate(misfits)
