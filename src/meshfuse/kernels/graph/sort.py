"""A stable radix sort of an index, a byte at a time, over only the bytes that it can fill.

`torch.sort` gives the same order, but cannot skip an index that is sorted already, as most lists of
receivers are. Otherwise it is no slower. On an H100, for indices of three bytes, it takes 96 µs for
1.2 million rows, and this 150; for two bytes and 330,000 rows, 60 and 45. A host-bound step of
MeshGraphNet took 9.6 ms with it, and 10.8 with this.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch
from meshfuse.kernels.runtime.limits import interpreting
from meshfuse.kernels.runtime.replay import scratch

DIGITS = tl.constexpr(256)
DESCENTS = tl.constexpr(256)  # their place among the counts, after the digits
WARP = tl.constexpr(32)


@triton.jit
def load_keys(keys: tl.tensor, row: tl.tensor, rows: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """Keys and their digits. Rows past the end sort last, where they do no harm."""
    key = tl.load(keys + row, row < rows, other=-1)
    return key, (key >> shift) & (DIGITS - 1)


@triton.jit
def count_equals_before(digit: tl.tensor) -> tl.tensor:
    """For each of a warp's digits, how many of the lanes before it hold the same one."""
    lane = tl.arange(0, WARP)
    is_before = (digit[:, None] == digit[None, :]) & (lane[:, None] < lane[None, :])
    return tl.sum(is_before.to(tl.int32), 0)


@triton.jit
def is_known_sorted(totals: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Whether an earlier pass has found that no key is smaller than the one before it."""
    return tl.load(totals + DESCENTS, shift > 0, other=1) == 0


@triton.jit(do_not_specialize=["rows", "shift"])
def count_digits_kernel(
    keys: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """counts[digit, block]. The first pass counts the descents too, as one more digit."""
    if not is_known_sorted(totals, shift):
        row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        key, digit = load_keys(keys, row, rows, shift)
        blocks = tl.num_programs(0).to(tl.int64)
        counts += tl.program_id(0)
        tl.store(counts + tl.arange(0, DIGITS) * blocks, tl.histogram(digit, DIGITS))
        if shift == 0:
            before = tl.load(keys + row - 1, (row > 0) & (row < rows), other=-1)
            tl.store(counts + DESCENTS * blocks, tl.sum((key < before).to(tl.int32), 0))


@triton.jit(do_not_specialize=["blocks", "shift"])
def scan_counts_kernel(
    counts: tl.tensor, totals: tl.tensor, blocks: tl.tensor, shift: tl.tensor, STEP: tl.constexpr
) -> None:
    """One program a digit: replace each block's count with that of the blocks before it."""
    if not is_known_sorted(totals, shift):
        takes_descents = (shift == 0) & (tl.program_id(0) == tl.num_programs(0) - 1)
        digit = tl.where(takes_descents, DESCENTS, tl.program_id(0))
        counts += digit.to(tl.int64) * blocks
        total = 0
        for first in range(0, blocks, STEP):
            block = first + tl.arange(0, STEP)
            count = tl.load(counts + block, block < blocks, other=0)
            tl.store(counts + block, total + tl.cumsum(count, 0) - count, block < blocks)
            total += tl.sum(count, 0)
        tl.store(totals + digit, total)


@triton.jit(do_not_specialize=["rows", "shift"])
def place_rows_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    new_keys: tl.tensor,
    new_order: tl.tensor,
    last_keys: tl.tensor,
    last_order: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A row goes after smaller digits, and after its own digit in earlier blocks and rows."""
    first = tl.program_id(0) * BLOCK
    if tl.load(totals + DESCENTS) > 0:
        digits = tl.arange(0, DIGITS)
        total = tl.load(totals + digits)
        earlier = tl.load(counts + digits.to(tl.int64) * tl.num_programs(0) + tl.program_id(0))
        next_places = tl.cumsum(total, 0) - total + earlier
        for start in range(first, tl.minimum(first + BLOCK, rows), STEP * WARP):
            loaded: tl.tuple = ()  # ahead of the work, in which each warp's rows wait for the last
            for part in tl.static_range(STEP):
                row = start + part * WARP + tl.arange(0, WARP)
                origin = tl.load(order + row, (row < rows) & (shift > 0), other=row)
                loaded += ((row, origin) + load_keys(keys, row, rows, shift),)
            for part in tl.static_range(STEP):
                row, origin, key, digit = loaded[part]
                place = tl.gather(next_places, digit, 0) + count_equals_before(digit)
                next_places += tl.histogram(digit, DIGITS)
                tl.store(new_keys + place, key, row < rows)
                tl.store(new_order + place, origin, row < rows)
    elif shift == 0:  # sorted already: write what the last pass would, and the others do nothing
        block = first + tl.arange(0, BLOCK)
        tl.store(last_keys + block, tl.load(keys + block, block < rows), block < rows)
        tl.store(last_order + block, block, block < rows)


def _choose_block(rows: int) -> tuple[int, int]:
    """Rows a program, and warps' worth of them that it loads at once.

    Larger blocks have fewer counts to write, and take longer to place their rows.
    """
    if interpreting():
        return 64, 1
    return 256 if rows < 1 << 18 else 512 if rows < 1 << 20 else 1024, 4


def sort(index: Tensor, order: Tensor, limit: int) -> Tensor:
    """Fill `order` with the rows of `index`, whose entries are below `limit`; return it sorted."""
    rows, slots = index.shape[0], DIGITS.value + 1
    block, step = _choose_block(rows)
    blocks = ceil_div(rows, block)
    counts, totals, spare, *buffers = (
        scratch(index, size, dtype=torch.int32)
        for size in (slots * blocks, slots, rows, rows, rows)
    )
    passes = max(ceil_div((limit - 1).bit_length(), 8), 1)
    keys, orders = index, (order, spare) if passes % 2 else (spare, order)
    last = buffers[(passes - 1) % 2], order
    for byte in range(passes):
        sizes = (rows, 8 * byte)
        moved = (orders[1 - byte % 2], counts, totals, buffers[byte % 2], orders[byte % 2])
        launch(count_digits_kernel, blocks, (keys, counts, totals), sizes, (block,), num_warps=2)
        digits = min(((limit - 1) >> 8 * byte) + 1, DIGITS.value)  # no row has a larger one
        launch(
            scan_counts_kernel,
            digits if byte else digits + 1,
            (counts, totals),
            (blocks, 8 * byte),
            (2048,),
        )
        launch(place_rows_kernel, blocks, (keys, *moved, *last), sizes, (block, step), num_warps=1)
        keys = buffers[byte % 2]
    return keys
