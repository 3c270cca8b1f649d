"""Laying out the shared memory through which a stage reads its parameters and rows.

The parameters come first. The blocks of rows take the slots after them in turn. Once a block has
been read, its slot gets the next block that will be read from there: one of this tile, or else the
slot's first of the next tile. So with a slot for each block, all rows come a whole tile ahead.
`kernels.graph.lookahead` has the functions that are printed here.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple

from meshfuse.rows.dense.stages import vector_bytes


class Fetch(NamedTuple):
    """A block that a tile reads."""

    size: int  # in bytes
    start: Callable[[str, str], str]  # prints its copy to a place, from "here" or from "ahead"
    read: Callable[[str], str]  # prints the statement that takes it from a place


class Statements(NamedTuple):
    size: int  # of the buffer, in bytes
    first: list[str]  # that fill it for the first tile
    steps: list[list[str]]  # for each block, those that wait for it, read it and refill its slot


class Buffer:
    def __init__(self, room: int, widths: Mapping[int, int]) -> None:
        """`room` is in bytes. `widths` are those of the parameters, by their operand's number."""
        self._room, self._fetches = room, list[Fetch]()
        self._widths = widths if sum(map(vector_bytes, widths.values())) <= room else {}
        *offsets, self._start = accumulate(map(vector_bytes, self._widths.values()), initial=0)
        self._offsets = dict(zip(self._widths, offsets, strict=True))

    def place_of(self, operand: int, column: int) -> str | None:
        """Of a parameter's column, if the buffer has it."""
        offset = self._offsets.get(operand)
        return None if offset is None else f"buffer + {offset + vector_bytes(column)}"

    def has_room_for(self, size: int) -> bool:
        return self._start + size <= self._room

    def add(self, fetch: Fetch) -> int:
        """Blocks are added in the order in which they are read. Returns its place in `steps`."""
        self._fetches.append(fetch)
        return len(self._fetches) - 1

    def _slot_sizes(self, slots: int) -> list[int]:
        return [max(fetch.size for fetch in self._fetches[slot::slots]) for slot in range(slots)]

    def lay_out(self) -> Statements:
        """With as many slots as fit."""
        fetches, count = self._fetches, len(self._fetches)
        fitting = (n for n in range(count, 0, -1) if self.has_room_for(sum(self._slot_sizes(n))))
        slots = next(fitting, 0)
        *offsets, size = accumulate(self._slot_sizes(slots), initial=self._start)
        places = [f"buffer + {offsets[at % slots]}" for at in range(count)]
        # The block that is fetched after each read.
        refills = [at + slots if at + slots < count else at % slots for at in range(count)]
        steps = []
        for at, refill in enumerate(refills):
            later = (at - refills.index(at) - 1) % count  # the copies that start after its own
            start = fetches[refill].start(places[at], "here" if refill > at else "ahead")
            steps.append([f"wait_for_blocks({later})", fetches[at].read(places[at]), start])
        first = [fetches[at].start(places[at], "ahead") for at in refills if at < slots]
        for operand, width in self._widths.items():
            place = self.place_of(operand, 0)
            first.append(f"place_parameter({place}, operands[{operand}], {width})")
        return Statements(size, first, steps)
