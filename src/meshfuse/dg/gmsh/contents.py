"""What a Gmsh file holds, whichever format it has. Nodes are still named by their tags."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.gmsh.sections import DamageError


class ElementType(NamedTuple):
    shape: str
    dim: int
    nodes: int  # the corners come first
    is_complete: bool = True

    @property
    def is_simplex(self) -> bool:
        return self.shape in ("point", "line", "triangle", "tetrahedron")


def _complete(shape: str, dim: int, numbers: list[int]) -> dict[int, ElementType]:
    """Gmsh's `numbers` for a shape at the orders 1, 2 and so on, with all their inner nodes."""

    def nodes(order: int) -> int:
        if shape == "prism":
            return math.comb(order + 2, 2) * (order + 1)
        if shape == "pyramid":
            return sum(side**2 for side in range(1, order + 2))
        return (
            (order + 1) ** dim if shape in ("quad", "hexahedron") else math.comb(order + dim, dim)
        )

    return {number: ElementType(shape, dim, nodes(at)) for at, number in enumerate(numbers, 1)}


def _incomplete(shape: str, dim: int, nodes: dict[int, int]) -> dict[int, ElementType]:
    """Types that lack their inner nodes, as `Mesh.SecondOrderIncomplete` makes them."""
    return {number: ElementType(shape, dim, count, False) for number, count in nodes.items()}


_TYPES = {
    15: ElementType("point", 0, 1),
    **_complete("line", 1, [1, 8, 26, 27, 28, *range(62, 67)]),
    **_complete("triangle", 2, [2, 9, 21, 23, 25, *range(42, 47)]),
    **_complete("quad", 2, [3, 10, 36, 37, 38, *range(47, 52)]),
    **_complete("tetrahedron", 3, [4, 11, 29, 30, 31, *range(71, 76)]),
    **_complete("hexahedron", 3, [5, 12, *range(92, 99)]),
    **_complete("prism", 3, [6, 13]),
    **_complete("pyramid", 3, [7, 14, *range(118, 125)]),
    **_incomplete("quad", 2, {16: 8}),
    **_incomplete("hexahedron", 3, {17: 20}),
    **_incomplete("prism", 3, {18: 15}),
    **_incomplete("pyramid", 3, {19: 13}),
    **_incomplete("triangle", 2, {20: 9, 22: 12, 24: 15}),
    **_incomplete("tetrahedron", 3, {137: 16, 32: 22, 33: 28}),
}


def element_type(number: int) -> ElementType:
    if number not in _TYPES:
        raise DamageError(f"it has elements of the unknown type {number}")
    return _TYPES[number]


class Block(NamedTuple):
    """Elements of one type."""

    type: ElementType
    nodes: Integers  # [elements, type.nodes], in Gmsh's order


class PeriodicLink(NamedTuple):
    """The mesh of the entity `copy` is that of `master`, moved."""

    dim: int
    copy: int
    master: int
    affine: Doubles  # the 16 entries of the matrix that moves the master, or none
    nodes: Integers  # [pairs, 2]: a node of the copy, and its master


@dataclass
class Contents:
    """Groups and entities have the key (dimension, tag): each dimension has its own tags."""

    tags: list[Integers] = field(default_factory=list)  # of the nodes, block by block
    points: list[Doubles] = field(default_factory=list)  # [nodes, 3] for each block
    blocks: list[Block] = field(default_factory=list)
    groups: dict[tuple[int, int], list[Block]] = field(default_factory=dict)
    entities: dict[tuple[int, int], list[Block]] = field(default_factory=dict)
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    links: list[PeriodicLink] = field(default_factory=list)
    is_one_partition: bool = False  # of several, which were saved in a file each
