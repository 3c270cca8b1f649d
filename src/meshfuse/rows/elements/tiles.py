"""How a schedule is laid out on a multiprocessor. Every choice that is open to tuning is here."""

from typing import NamedTuple

from meshfuse.rows.elements.schedule import DEPTH, Phase, Product, Schedule

LANES = 32  # of a warp
ROWS, TARGETS = 16, 8  # of one multiply-add on the tensor cores, which has a depth of `DEPTH`
MAX_SHARED_BYTES = 226 << 10
_REGISTERS = 1 << 16  # of a multiprocessor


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


def resident(plan: Schedule, tile: Tile) -> int:
    """How many programs a multiprocessor holds. Each takes a KiB of shared memory for itself."""
    by_memory = (MAX_SHARED_BYTES + 2048) // (8 * plan.buffer * tile.elements + 1152)
    return min(by_memory, _REGISTERS // (LANES * tile.warps * tile.registers), 32)


def _cycles(step: Phase | Product, tile: Tile) -> tuple[float, float]:
    """How long one task takes its warp, and how long it keeps the whole multiprocessor busy."""
    if isinstance(step, Phase):
        return 800 + 10 * len(step.values), 0.7 * len(step.values)
    tiles = cut(step, tile)
    count = tiles.height * tiles.width
    return 300 + tiles.steps * max(32, 16 * count), tiles.steps * (4 * tiles.height + 3 * count)


def _cost(plan: Schedule, tile: Tile) -> float:
    """Cycles for each element. A round lasts as long as its busiest warp, and programs overlap.

    The figures are rough. They only have to order the blocks as timings on an H100 do.
    """
    waiting = busy = 0.0
    for steps in plan.rounds:
        turns = [_cycles(step, tile) for step in steps for _ in range(tasks(step, tile))]
        waiting += max(sum(own for own, _ in turns[at :: tile.warps]) for at in range(tile.warps))
        busy += sum(share for _, share in turns)
    # Shared memory is taken from the cache, and many warps wait longer for one another.
    crowding = 8 * plan.buffer * tile.elements * resident(plan, tile) / 1e6 + tile.warps / 40
    return (waiting / resident(plan, tile) + busy) * (1 + crowding) / tile.elements


def choose_tile(plan: Schedule, count: int) -> Tile:
    """Of `count` elements, a block takes few enough that all multiprocessors get some."""
    # Waiting for gathers takes most of a warp's time, so light work runs with more warps. A task of
    # one tile then keeps the matmul from spilling. On an H100, `dg`'s kernel takes 88 µs with 80
    # registers and 109 µs with 128. Roe's flux spills below 128, and gains nothing there.
    is_light = max(phase.work for phase in plan.phases) <= 128
    registers, width = (80, 1) if is_light else (128, 3)
    most = min(MAX_SHARED_BYTES // (8 * max(plan.buffer, 1)), max(count // 256, 8), 64)
    tiles = [
        Tile(elements, warps, registers, width=width)
        for warps in (2, 4, 8)
        for elements in range(1, most + 1)
    ]
    tile = min(tiles, key=lambda tile: _cost(plan, tile))
    # Where shared memory limits the programs, each may as well have more registers.
    spare = _REGISTERS // (LANES * tile.warps * resident(plan, tile)) // 8 * 8
    return tile._replace(registers=min(spare, 255))
