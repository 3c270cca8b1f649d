"""From the contents of a Gmsh file to a mesh."""

import os

import numpy as np
from scipy.spatial import KDTree

from meshfuse.arrays import Integers
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.gmsh.contents import Block, Contents, PeriodicLink
from meshfuse.dg.gmsh.parsing import parse
from meshfuse.dg.gmsh.sections import DamageError
from meshfuse.dg.mesh import Mesh, row_labels
from meshfuse.files import PathLike

MAX_FILE_BYTES = 4 << 30


class _Nodes:
    """The nodes in the file's order. Tags are searched for, since they may be huge and sparse."""

    def __init__(self, contents: Contents) -> None:
        tags, self.points = np.concatenate(contents.tags), np.concatenate(contents.points)
        self._tags, self._firsts = np.unique(tags, return_index=True)
        repeats = np.flatnonzero(self.find(tags) != np.arange(len(tags)))
        is_moved = (self.points[repeats] != self.points[self.find(tags[repeats])]).any(1)
        if is_moved.any():
            raise DamageError(f"it has two nodes with the tag {tags[repeats[is_moved][0]]}")

    def find(self, tags: Integers) -> Integers:
        """The place of each among the nodes, or -1."""
        at = np.searchsorted(self._tags, tags).clip(max=len(self._tags) - 1)
        return np.where(self._tags[at] == tags, self._firsts[at], -1)

    def require(self, tags: Integers) -> Integers:
        if ((found := self.find(tags)) < 0).any():
            raise DamageError(f"an element has the node {tags[found < 0][0]}, which $Nodes lacks")
        return found

    def corners(self, blocks: list[Block], dim: int) -> Integers:
        """[elements, dim + 1], of blocks of that dimension, which must hold simplices."""
        parts = [block.nodes[:, : dim + 1] for block in blocks if block.type.is_simplex]
        return self.require(np.concatenate([np.empty((0, dim + 1), np.int64), *parts]))


def _elements(contents: Contents, nodes: _Nodes, dim: int, name: str) -> Integers:
    """[elements, nodes], with all the nodes of each."""
    blocks = [block for block in contents.blocks if block.type.dim == dim and len(block.nodes)]
    for kind, tags in blocks:
        if not kind.is_simplex:
            fault = "only triangles and tetrahedra are supported, so mesh it without `Recombine`"
        elif not kind.is_complete:
            fault = "it lacks its inner nodes, so mesh it with `Mesh.SecondOrderIncomplete = 0`"
        elif kind != blocks[0].type:
            fault = (
                f"others have {blocks[0].type.nodes} nodes, so mesh all with one "
                "`Mesh.ElementOrder`"
            )
        else:
            continue
        where = place(nodes.points[nodes.require(tags[0])].mean(0))
        shape = f"{kind.shape} with {kind.nodes} nodes" if kind.is_simplex else kind.shape
        raise InputError(f"{name} has an element of type {shape} at {where}; {fault}")
    elements = nodes.require(np.concatenate([block.nodes for block in blocks]))
    # Format 2.2 lists an element once for each group that it is in.
    _, firsts = np.unique(row_labels(np.sort(elements[:, : dim + 1], 1)), return_index=True)
    return elements[np.sort(firsts)]


def _boundaries(contents: Contents, nodes: _Nodes, dim: int, name: str) -> dict[str, Integers]:
    """The faces of each physical group. A group without a name is named by its number."""
    names = {tag: text for (own, tag), text in contents.names.items() if own == dim - 1}
    groups: dict[str, list[Block]] = {}
    for (own, tag), blocks in contents.groups.items():
        if own == dim - 1:
            if tag not in names and str(tag) in names.values():
                raise InputError(
                    f"{name} has a group named '{tag}' and an unnamed group with the number "
                    f"{tag}; give that one a name"
                )
            groups.setdefault(names.get(tag, str(tag)), []).extend(blocks)
    for text in names.values():
        groups.setdefault(text, [])
    return {text: nodes.corners(blocks, dim - 1) for text, blocks in groups.items()}


def _listed_pairs(link: PeriodicLink, nodes: _Nodes) -> Integers:
    """Gmsh also lists the nodes of entities that it did not save, and those are left out."""
    pairs = nodes.find(link.nodes)
    return pairs[(pairs >= 0).all(1)]


def _periodic_pairs(
    link: PeriodicLink, contents: Contents, nodes: _Nodes, rim: Integers
) -> Integers:
    """[pairs, 2]: the vertices that a link lists, and those that its motion implies.

    Some files list none, and older ones leave a side's rim to the links of lower dimensions.
    """
    pairs, points = _listed_pairs(link, nodes), nodes.points
    copies, masters = (
        np.unique(nodes.corners(contents.entities.get((link.dim, tag), []), link.dim))
        for tag in (link.copy, link.master)
    )
    if len(pairs) and not np.isin(pairs, rim).any():
        copies, masters = np.union1d(copies, rim), np.union1d(masters, rim)
    copies = np.setdiff1d(copies, pairs[:, 0])
    if not (len(copies) and len(masters) and (len(link.affine) or len(pairs))):
        return pairs
    with np.errstate(all="ignore"):  # the numbers are checked below
        if len(link.affine):
            matrix = link.affine.reshape(4, 4)
            moved = points[masters] @ matrix[:3, :3].T + matrix[:3, 3]
        else:
            moved = points[masters] + (points[pairs[0, 0]] - points[pairs[0, 1]])
    if not (np.isfinite(moved).all() and np.isfinite(points[copies]).all()):
        raise DamageError("$Periodic has a matrix or a node that is not finite")
    gaps, nearest = KDTree(moved).query(points[copies])
    is_near = gaps <= 1e-8 * np.ptp(points[np.concatenate([copies, masters])], 0).max()
    return np.concatenate([pairs, np.column_stack([copies[is_near], masters[nearest[is_near]]])])


def _mesh(contents: Contents, name: str) -> Mesh:
    if contents.is_one_partition:
        raise InputError(
            f"{name} holds only one partition of a mesh; "
            "save all in one file, with `Mesh.PartitionSplitMeshFiles = 0`"
        )
    dim = max((block.type.dim for block in contents.blocks if len(block.nodes)), default=0)
    if dim < 2:
        raise InputError(f"{name} has no triangles or tetrahedra; is their physical group missing?")
    nodes = _Nodes(contents)
    elements = _elements(contents, nodes, dim, name)
    if dim == 2:
        used = nodes.points[np.unique(elements)]  # a construction point may lie anywhere
        with np.errstate(all="ignore"):
            *extent, depth = np.ptp(used, 0)
        if not np.isfinite(depth) or depth > 1e-10 * np.max(extent):
            raise InputError(
                f"the triangles in {name} do not lie in a plane of constant z; move them into "
                "one, or if they bound a volume, mesh that and give it a physical group"
            )
    lower = [_listed_pairs(link, nodes) for link in contents.links if link.dim < dim - 1]
    rim = np.unique(np.concatenate([np.empty((0, 2), np.int64), *lower]))
    sides = [link for link in contents.links if link.dim == dim - 1]
    periodic = [_periodic_pairs(link, contents, nodes, rim) for link in sides]
    boundaries = _boundaries(contents, nodes, dim, name)
    return Mesh(nodes.points[:, :dim], elements, boundaries, periodic=periodic, name=name)


def read_gmsh(path: PathLike) -> Mesh:
    """A `.msh` file of format 2.2 or 4.1. Physical groups of faces become the boundary names."""
    name = repr(os.fspath(path))
    if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than {MAX_FILE_BYTES >> 30} GiB")
    try:
        with open(path, "rb") as file:
            contents = parse(file.read(size))
        return _mesh(contents, name)
    except DamageError as error:
        raise InputError(
            f"{name} is no whole Gmsh file of format 2.2 or 4.1: {error}; "
            "have Gmsh write it again, with `-format msh41`"
        ) from None
