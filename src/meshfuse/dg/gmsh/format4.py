"""Format 4.1, in which elements belong to entities, and entities to groups."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshfuse.dg.gmsh.contents import Block, Contents, PeriodicLink, element_type
from meshfuse.dg.gmsh.sections import DamageError, Numbers, Section


class _Entity(NamedTuple):
    groups: set[int]
    parent: tuple[int, int]  # the entity that partitioning cut this one from, or else itself


def _dimensions(numbers: Numbers) -> Iterator[int]:
    """That of each entity in a list, which starts with the counts of the four dimensions."""
    for dim, count in enumerate([numbers.count() for _ in range(4)]):
        for _ in range(count):
            yield dim


def _groups(numbers: Numbers, dim: int) -> set[int]:
    """Read the end of an entity's record. A minus only says that the group reverses the entity."""
    numbers.take("double", 6 if dim else 3)  # its bounding box
    groups = set(np.abs(numbers.counted("int")).tolist())
    if dim:
        numbers.counted("int")  # the entities that bound it
    return groups


class Format4:
    def __init__(self, contents: Contents, types: Mapping[str, np.dtype[Any]] | None) -> None:
        self._contents = contents
        self._entities: dict[tuple[int, int], _Entity] = {}
        self._blocks: list[tuple[int, Block]] = []  # each with the tag of its entity
        self._partitioned: dict[tuple[int, int], list[int]] = {}  # the partitions of an entity

        def whole(read: Callable[[Numbers], None]) -> Callable[[Section], None]:
            def reader(section: Section) -> None:
                read(numbers := Numbers(section, types))
                numbers.finish()

            return reader

        self.readers = {
            "entities": whole(self._model_entities),
            "partitionedentities": whole(self._partitioned_entities),
            "nodes": whole(self._nodes),
            "elements": whole(self._elements),
            "periodic": whole(self._periodic),
        }

    def _add(self, key: tuple[int, int], entity: _Entity) -> None:
        if self._entities.setdefault(key, entity) != entity:
            raise DamageError(f"it lists entity {key[1]} of dimension {key[0]} twice")

    def _model_entities(self, numbers: Numbers) -> None:
        for dim in _dimensions(numbers):
            key = dim, int(numbers.take("int", 1)[0])
            self._add(key, _Entity(_groups(numbers, dim), key))

    def _partitioned_entities(self, numbers: Numbers) -> None:
        numbers.count()  # of the partitions
        numbers.table(numbers.count(), ("int", 2))  # the entities of ghost elements
        for dim in _dimensions(numbers):
            tag, parent_dim, parent = numbers.take("int", 3).tolist()
            self._partitioned[dim, tag] = numbers.counted("int").tolist()
            self._add((dim, tag), _Entity(_groups(numbers, dim), (parent_dim, parent)))

    def _nodes(self, numbers: Numbers) -> None:
        blocks = numbers.count()
        numbers.take("size_t", 3)  # the count of nodes, and their least and greatest tags
        for _ in range(blocks):
            dim, _, is_parametric = numbers.take("int", 3).tolist()
            tags = numbers.counted("size_t")
            parameters = "double", min(dim, 3) if is_parametric else 0
            self._contents.tags.append(tags)
            self._contents.points.append(numbers.table(len(tags), ("double", 3), parameters)[0])

    def _elements(self, numbers: Numbers) -> None:
        blocks = numbers.count()
        numbers.take("size_t", 3)
        for _ in range(blocks):
            dim, entity, number = numbers.take("int", 3).tolist()
            if (kind := element_type(number)).dim != dim:
                raise DamageError(f"an entity of dimension {dim} has elements of type {kind.shape}")
            _, nodes = numbers.table(numbers.count(), ("size_t", 1), ("size_t", kind.nodes))
            if len(nodes):
                self._blocks.append((entity, Block(kind, nodes)))

    def _periodic(self, numbers: Numbers) -> None:
        for _ in range(numbers.count()):
            dim, copy, master = numbers.take("int", 3).tolist()
            if len(affine := numbers.counted("double")) not in (0, 16):
                raise DamageError(f"a matrix in $Periodic has {len(affine)} entries, not 16")
            [nodes] = numbers.table(numbers.count(), ("size_t", 2))
            self._contents.links.append(PeriodicLink(dim, copy, master, affine, nodes))

    def _lacks_partitions(self) -> bool:
        """Whether the partitioned entities have several partitions, and the elements only one."""
        listed = {number for numbers in self._partitioned.values() for number in numbers}
        top = max((block.type.dim for _, block in self._blocks), default=0)
        keys = [(top, tag) for tag, block in self._blocks if block.type.dim == top]
        held = {number for key in keys for number in self._partitioned.get(key, [])}
        return len(held) == 1 and len(listed) > 1

    def finish(self) -> None:
        contents = self._contents
        contents.is_one_partition = self._lacks_partitions()
        for tag, block in self._blocks:
            dim = block.type.dim
            contents.blocks.append(block)
            if not self._entities or contents.is_one_partition:
                continue
            if (dim, tag) not in self._entities:
                raise DamageError(f"it lacks entity {tag} of dimension {dim}, which has elements")
            entity = self._entities[dim, tag]
            # A cut between partitions lies inside its parent. Some versions of Gmsh give the cut
            # the parent's groups, whose tags mean other groups in the cut's own dimension.
            if entity.parent[0] == dim:
                contents.entities.setdefault(entity.parent, []).append(block)
                for group in entity.groups | self._entities.get(entity.parent, entity).groups:
                    contents.groups.setdefault((dim, group), []).append(block)
