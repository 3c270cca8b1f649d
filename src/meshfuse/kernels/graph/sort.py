"""A stable radix sort of an index, nine bits at a time, over only the bits that it can fill.

It moves *pairs*: an int64 with a row's key in its upper half and the row in its lower half. Stores
to scattered places take most of the time, and a pair needs only one.

`torch.sort` gives the same order, but cannot skip an index that is sorted already, as most lists of
receivers are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.counters import (
    DIGIT_BITS,
    DIGITS,
    WARP,
    count_off,
    histogram,
    new_counters,
)
from meshfuse.kernels.runtime.launch import ceil_div, launch
from meshfuse.kernels.runtime.limits import interpreting
from meshfuse.kernels.runtime.replay import scratch

GROUP = tl.constexpr(8)  # digits whose counts are scanned together: one sector of memory
DESCENTS = DIGITS  # their place among a block's counts: a group after the digits
SLOTS = tl.constexpr(DIGITS.value + GROUP.value)


@triton.jit
def load_pairs(
    index: tl.tensor, pairs: tl.tensor, row: tl.tensor, rows: tl.tensor, shift: tl.tensor
) -> tl.tuple:
    """With their digits. The first pass reads `index`. Rows past the end sort last, harmlessly."""
    key = tl.load(index + row, (row < rows) & (shift == 0), other=-1)
    moved = tl.load(pairs + row, (row < rows) & (shift > 0), other=-1)
    pair = tl.where(shift == 0, key.to(tl.int64) << 32 | row, moved)
    return pair, ((pair >> 32).to(tl.int32) >> shift) & (DIGITS - 1)


@triton.jit
def is_known_sorted(totals: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Whether an earlier pass has found that no key is smaller than the one before it."""
    return tl.load(totals + DESCENTS, shift > 0, other=1) == 0


@triton.jit(do_not_specialize=["rows", "shift"])
def count_digits_kernel(
    index: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """counts[block, digit]. The first pass counts the descents too, as one more digit."""
    if not is_known_sorted(totals, shift):
        row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        counts += tl.program_id(0).to(tl.int64) * SLOTS
        pair, digit = load_pairs(index, pairs, row, rows, shift)
        before = tl.load(index + row - 1, (row > 0) & (row < rows) & (shift == 0), other=-1)
        tl.store(counts + tl.arange(0, DIGITS), histogram(digit))
        if shift == 0:
            descents = tl.sum(((pair >> 32) < before).to(tl.int32), 0)
            tl.store(counts + DESCENTS + tl.arange(0, GROUP), descents)


@triton.jit(do_not_specialize=["blocks", "shift"])
def scan_counts_kernel(
    counts: tl.tensor,
    totals: tl.tensor,
    blocks: tl.tensor,
    shift: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """For a group of digits, replace each block's count with that of the blocks before it."""
    if not is_known_sorted(totals, shift):
        takes_descents = (shift == 0) & (tl.program_id(0) == tl.num_programs(0) - 1)
        digit = tl.where(takes_descents, DESCENTS // GROUP, tl.program_id(0)) * GROUP
        digit += tl.arange(0, GROUP)
        total = tl.zeros([GROUP], tl.int32)
        # A thread sums a run of blocks alone, which leaves less to scan across the threads.
        for first in range(0, blocks, RUNS * RUN):
            block = first + tl.arange(0, RUNS)[:, None] * RUN
            own = counts + block.to(tl.int64) * SLOTS + digit[None, :]
            before: tl.tuple = (tl.zeros(own.shape, tl.int32),)
            for k in tl.static_range(RUN):
                before += (before[k] + tl.load(own + k * SLOTS, block + k < blocks, other=0),)
            earlier = total[None, :] + tl.cumsum(before[RUN], 0) - before[RUN]
            for k in tl.static_range(RUN):
                tl.store(own + k * SLOTS, earlier + before[k], block + k < blocks)
            total += tl.sum(before[RUN], 0)
        tl.store(totals + digit, total)


@triton.jit(do_not_specialize=["rows", "shift"])
def place_rows_kernel(
    index: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    new_pairs: tl.tensor,
    last_pairs: tl.tensor,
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
        earlier = tl.load(counts + tl.program_id(0).to(tl.int64) * SLOTS + digits)
        next_places = new_counters(tl.cumsum(total, 0) - total + earlier)
        for start in range(first, tl.minimum(first + BLOCK, rows), STEP * WARP):
            loaded: tl.tuple = ()  # ahead of the work, in which each warp's rows wait for the last
            for part in tl.static_range(STEP):
                row = start + part * WARP + tl.arange(0, WARP)
                loaded += ((row,) + load_pairs(index, pairs, row, rows, shift),)
            for part in tl.static_range(STEP):
                row, pair, digit = loaded[part]
                place, next_places = count_off(next_places, digit)
                tl.store(new_pairs + place, pair, row < rows)
    elif shift == 0:  # sorted already: write what the last pass would, and the others do nothing
        block = first + tl.arange(0, BLOCK)
        tl.store(last_pairs + block, load_pairs(index, pairs, block, rows, shift)[0], block < rows)


def _choose_block(rows: int) -> tuple[int, int]:
    """Rows a program, and warps' worth of them that it loads at once.

    Larger blocks have fewer counts to write, and take longer to place their rows.
    """
    if interpreting():
        return 64, 1
    return 512 if rows < 1 << 20 else 1024, 8


def sort(index: Tensor, limit: int) -> Tensor:
    """The sorted pairs of `index`, whose entries are below `limit`."""
    rows, bits = index.shape[0], DIGIT_BITS.value
    block, step = _choose_block(rows)
    blocks = ceil_div(rows, block)
    counts, totals = (scratch(index, n, SLOTS.value, dtype=torch.int32) for n in (blocks, 1))
    pairs, moved = (scratch(index, rows, dtype=torch.int64) for _ in range(2))
    passes = max(ceil_div((limit - 1).bit_length(), bits), 1)
    runs = (2, 2) if interpreting() else (128, 10)
    last = moved if passes % 2 else pairs
    for shift in range(0, passes * bits, bits):
        read, sizes = (index, pairs, counts, totals), (rows, shift)
        launch(count_digits_kernel, blocks, read, sizes, (block,), num_warps=1)
        digits = min(((limit - 1) >> shift) + 1, DIGITS.value)  # no row has a larger one
        groups = ceil_div(digits, GROUP.value) + (shift == 0)
        launch(
            scan_counts_kernel, groups, read[2:], (blocks, shift), runs, num_warps=8, maxnreg=128
        )
        launch(place_rows_kernel, blocks, (*read, moved, last), sizes, (block, step), num_warps=1)
        pairs, moved = moved, pairs
    return last
