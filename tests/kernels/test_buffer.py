"""The order of a stage's copies to shared memory. The interpreter copies at once, so it would
not notice a block that is read before it has arrived."""

import itertools
from collections import deque

import pytest

from meshfuse.rows.dense.buffer import Buffer, Fetch

START = 128  # after a parameter


def ring_of(sizes, room):
    buffer = Buffer(START + room, {0: 32})
    for k, size in enumerate(sizes):
        buffer.add(Fetch(size, f"fetch({k}, {{}}, {{}})".format, f"read({k}, {{}})".format))
    return buffer.lay_out()


def run(sizes, ring, tiles=3):
    """A copy spoils its place at once, and arrives as late as it may."""
    memory, pending, reads = {}, deque(), []

    def fetch(block, offset, tile):
        places = range(offset, offset + sizes[block])
        assert START <= places[0] <= places[-1] < ring.size
        memory.update(dict.fromkeys(places))
        pending.append(dict.fromkeys(places, (tile, block)))

    def wait_for_blocks(later):
        while len(pending) > later:
            memory.update(pending.popleft())

    def read(block, offset):
        reads.append({memory[place] for place in range(offset, offset + sizes[block])})

    names = {"fetch": fetch, "wait_for_blocks": wait_for_blocks, "read": read, "buffer": 0}
    names |= {"place_parameter": lambda *_: None, "operands": [None]}
    exec("\n".join(ring.first), names | {"ahead": 0})
    for tile in range(tiles):
        exec("\n".join(itertools.chain(*ring.steps)), names | {"here": tile, "ahead": tile + 1})
    return reads


@pytest.mark.parametrize("count", range(6))
def test_each_block_has_arrived_when_it_is_read(count):
    for sizes in itertools.product((1, 2), repeat=count):
        for room in range(2, 2 * count + 2):
            ring = ring_of(sizes, room)
            assert ring.size <= START + room
            assert run(sizes, ring) == [
                {read} for read in itertools.product(range(3), range(count))
            ]


def test_with_room_for_all_blocks_only_the_oldest_is_waited_for():
    assert {wait for wait, *_ in ring_of([1, 2, 2], 5).steps} == {"wait_for_blocks(2)"}
