"""How a schedule is laid out on a multiprocessor. Every choice that is open to tuning is here."""

from typing import NamedTuple

from meshfuse.rows.elements.schedule import DEPTH, Phase, Product, Schedule

LANES = 32  # of a warp
ROWS, TARGETS = 16, 8  # of one multiply-add on the tensor cores, which has a depth of `DEPTH`
MAX_SHARED_BYTES = 226 << 10
SHARED_BYTES = 194 << 10


class Tile(NamedTuple):
    elements: int  # in a block
    warps: int
    registers: int  # the most that a thread may have
    height: int = 1  # the most tiles of a product's task, along its rows
    width: int = 3  # and along its targets
    unroll: int = 5  # of the loop over a product's depth
    early_loads: int = 24  # how many numbers a phase asks for before it starts to compute


class Cut(NamedTuple):
    """A product's tasks: how many there are each way, and how many tiles each of them has."""

    down: int
    across: int
    height: int
    width: int
    steps: int  # through the depth


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def cut(product: Product, tile: Tile) -> Cut:
    rows = _ceil_div(product.fields * tile.elements, ROWS)
    targets = _ceil_div(product.width, TARGETS)
    down, across = _ceil_div(rows, tile.height), _ceil_div(targets, tile.width)
    sides = _ceil_div(rows, down), _ceil_div(targets, across)
    return Cut(down, across, *sides, _ceil_div(product.depth, DEPTH))


def tasks(step: Phase | Product, tile: Tile) -> int:
    if isinstance(step, Phase):
        return _ceil_div(step.width * tile.elements, LANES)
    tiles = cut(step, tile)
    return tiles.down * tiles.across


def multiplies(plan: Schedule, tile: Tile) -> float:
    """Of the matmuls, for one element and with their padding."""
    cuts = (cut(product, tile) for product in plan.products)
    count = sum(c.down * c.height * c.across * c.width * c.steps for c in cuts)
    return count * ROWS * TARGETS * DEPTH / tile.elements


def choose_tile(plan: Schedule, count: int) -> Tile:
    work = max(phase.work for phase in plan.phases)
    registers = 80 if work <= 128 else 128
    widest = max(phase.width for phase in plan.phases)
    warps = 4 if plan.buffer * 8 * 256 // widest <= SHARED_BYTES // 4 else 8
    resident = 65536 // (LANES * warps * registers)
    most = min(SHARED_BYTES // (8 * max(plan.buffer, 1) * resident), 256 // widest)
    return Tile(max(most, 1), warps, registers)
