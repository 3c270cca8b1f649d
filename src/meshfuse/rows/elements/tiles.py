"""How a schedule is laid out on a multiprocessor. Every choice that is open to tuning is here."""

from typing import NamedTuple

from meshfuse.rows.elements.schedule import DEPTH_STEP, Product, Schedule

# For the buffers of one multiprocessor's programs: its share of 36 MB of an H100's L2 cache.
CACHE_BYTES = 272 << 10
_MULTIPLIES_A_VALUE = 512  # a matmul makes about this many while a phase computes one value


class Tile(NamedTuple):
    elements: int  # in a block
    resident: int  # programs on one multiprocessor
    lanes: int = 128  # the columns that a phase takes at a time, one for each thread
    rows: int = 64  # of one `tl.dot`
    targets: int = 32  # its most columns
    warps: int = 4  # with 8, Triton 3.6 computes a small float64 tile wrongly

    @property
    def registers(self) -> int:
        """The most that a thread may have, if all resident programs are to fit."""
        return min(65536 // (32 * self.warps * self.resident) // 8 * 8, 255)


def _padded(size: int, step: int) -> int:
    return -(-size // step) * step


def padded_width(product: Product) -> int:
    return _padded(product.width, DEPTH_STEP)


def multiplies(plan: Schedule, tile: Tile) -> float:
    """Of the matmuls, for one element and with their padding."""
    return (
        sum(
            _padded(each.fields * tile.elements, tile.rows) * each.operand.step * padded_width(each)
            for each in plan.products
        )
        / tile.elements
    )


def choose_tile(plan: Schedule) -> Tile:
    """The block that leaves the fewest lanes and rows idle, among those that stay in the cache.

    More work needs more registers, so that fewer programs fit.
    """
    work = max(phase.work for phase in plan.phases)
    resident = 4 if work <= 128 and len(plan.products) == 1 else 3 if work <= 200 else 2
    most = CACHE_BYTES // (8 * plan.buffer * resident)

    def cost(tile: Tile) -> float:
        lanes = (_padded(p.width * tile.elements, tile.lanes) * len(p.values) for p in plan.phases)
        return (
            sum(lanes) / tile.lanes / tile.elements + multiplies(plan, tile) / _MULTIPLIES_A_VALUE
        )

    return min((Tile(count, resident) for count in range(1, min(max(most, 1), 32) + 1)), key=cost)
