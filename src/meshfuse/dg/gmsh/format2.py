"""Format 2.2, in which each element carries its own group and entity."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshfuse.arrays import Integers
from meshfuse.dg.gmsh.contents import Block, Contents, ElementType, PeriodicLink, element_type
from meshfuse.dg.gmsh.sections import DamageError, Numbers, Section

_COUNT = re.compile(rb"\s*(\d{1,18})[ \t]*(?:\r\n?|\n)")
_AFFINE = -1  # stands for the word "Affine", where a count could stand as well
# With `Mesh.PartitionOldStyleMsh2 = 0`, Gmsh replaces each group by its pieces in the partitions.
_PIECE = re.compile(r"_part\{([\d,]+)\}_physical\{-?(\d{1,18})\}_dim\{\d\}")


class Format2:
    def __init__(self, contents: Contents, types: Mapping[str, np.dtype[Any]] | None) -> None:
        self._contents, self._types = contents, types
        self._partitions: set[int] = set()
        self.readers: dict[str, Callable[[Section], None]] = {
            "nodes": self._nodes,
            "parametricnodes": self._parametric_nodes,
            "elements": self._elements,
            "periodic": self._periodic,
        }

    def _counted(self, section: Section) -> tuple[int, Numbers]:
        """The count of records is a line of text, even in a binary file."""
        if not (line := _COUNT.match(section.body)):
            raise DamageError(f"${section.name} does not start with a count")
        return int(line[1]), Numbers(Section(section.name, section.body[line.end() :]), self._types)

    def _nodes(self, section: Section) -> None:
        count, numbers = self._counted(section)
        tags, points = numbers.table(count, ("int", 1), ("double", 3))
        self._contents.tags.append(tags[:, 0])
        self._contents.points.append(points)
        numbers.finish()

    def _parametric_nodes(self, section: Section) -> None:
        """A node also has its entity's dimension and tag, and its place on a curve or surface."""
        left, numbers = self._counted(section)
        start = ("int", 1), ("double", 3), ("int", 1)
        while left:
            dim = int(numbers.peek(*start)[2][0])
            parameters = "double", dim if dim in (1, 2) else 0
            tags, points, *_ = numbers.run(left, 2, *start, ("int", 1), parameters)
            self._contents.tags.append(tags[:, 0])
            self._contents.points.append(points)
            left -= len(tags)
        numbers.finish()

    def _elements(self, section: Section) -> None:
        left, numbers = self._counted(section)
        runs: dict[ElementType, list[Integers]] = {}
        while left > 0:
            kind, tags, nodes = (_text_run if numbers.is_text else _binary_run)(numbers, left)
            # The tags, where present, are the group, the entity, and a counted list of partitions.
            known = np.zeros((len(tags), 4), np.int64)
            known[:, : tags.shape[1]] = tags[:, :4]
            runs.setdefault(kind, []).append(np.column_stack([known, nodes]))
            left -= len(nodes)
        numbers.finish()
        for kind, parts in runs.items():
            rows = np.concatenate(parts)
            block = Block(kind, rows[:, 4:])
            self._contents.blocks.append(block)
            _distribute(block, np.abs(rows[:, 0]), self._contents.groups)
            _distribute(block, rows[:, 1], self._contents.entities)
            self._partitions.update(np.unique(rows[rows[:, 2] > 0, 3]).tolist())

    def _periodic(self, section: Section) -> None:
        """This section is text even in a binary file."""
        text = bytes(section.body).replace(b"Affine", b"%d " % _AFFINE)
        numbers = Numbers(Section(section.name, memoryview(text)), None)
        for _ in range(numbers.count()):
            dim, copy, master = numbers.take("int", 3).tolist()
            has_affine = numbers.peek(("int", 1))[0][0] == _AFFINE
            affine = numbers.take("double", 17 if has_affine else 0)[1:]
            [nodes] = numbers.table(numbers.count(), ("int", 2))
            self._contents.links.append(PeriodicLink(dim, copy, master, affine, nodes))
        numbers.finish()

    def _unite_pieces(self) -> None:
        """Give the elements of each piece of a group back to that group.

        The cut between two partitions is named after the group that it cuts, one dimension higher.
        """
        names, groups = self._contents.names, self._contents.groups
        pieces = {key: found for key, name in names.items() if (found := _PIECE.fullmatch(name))}
        wholes = {(dim, int(found[2])) for (dim, _), found in pieces.items() if "," not in found[1]}
        top = max((dim for dim, _ in wholes), default=0)
        for (dim, tag), found in pieces.items():
            del names[dim, tag]
            blocks, group = groups.pop((dim, tag), []), int(found[2])
            if "," in found[1] and (dim + 1, group) in wholes:
                if group and dim == top - 1 and (dim, group) in wholes:
                    raise DamageError(f"{found[0]!r} may be a cut, or faces of the group {group}")
            elif group:
                groups.setdefault((dim, group), []).extend(blocks)

    def finish(self) -> None:
        self._unite_pieces()
        # The format does not count the partitions, but absent ones leave gaps in the nodes' tags.
        tags = np.concatenate(self._contents.tags)
        has_gaps = bool(tags.max(initial=0) > len(tags))
        self._contents.is_one_partition = len(self._partitions - {0}) == 1 and has_gaps


def _text_run(numbers: Numbers, limit: int) -> tuple[ElementType, Integers, Integers]:
    """Each element is its number, its type, a count of tags, its tags and its nodes."""
    _, number, count = numbers.peek(("int", 3))[0].tolist()
    kind = element_type(number)
    columns = ("int", 1), ("int", 2), ("int", count), ("int", kind.nodes)
    *_, tags, nodes = numbers.run(limit, 1, *columns)
    return kind, tags, nodes


def _binary_run(numbers: Numbers, limit: int) -> tuple[ElementType, Integers, Integers]:
    """A header gives a type, a count of elements and a count of tags. Gmsh's counts are all one."""
    number, elements, count = numbers.peek(("int", 3))[0].tolist()
    kind = element_type(number)
    columns = ("int", 1), ("int", count), ("int", kind.nodes)
    if elements == 1:
        *_, tags, nodes = numbers.run(limit, 0, ("int", 3), *columns)
    else:
        numbers.take("int", 3)
        _, tags, nodes = numbers.table(elements, *columns)
    return kind, tags, nodes


def _distribute(block: Block, tags: Integers, owners: dict[tuple[int, int], list[Block]]) -> None:
    """Give each element to the group or entity that its tag names. Zero names none."""
    order = np.argsort(tags, kind="stable")
    found, starts = np.unique(tags[order], return_index=True)
    for tag, members in zip(found.tolist(), np.split(order, starts)[1:], strict=True):
        if tag:
            part = Block(block.type, block.nodes[members])
            owners.setdefault((block.type.dim, tag), []).append(part)
