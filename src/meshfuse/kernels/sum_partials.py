"""The last step of a parameter's gradient: add up the partial sums that programs left."""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch

TILE = 4096


@triton.jit(do_not_specialize=["rows"])
def sum_partials_kernel(
    partials: tl.tensor,
    totals: tl.tuple,
    rows: tl.tensor,
    ENDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The totals lie side by side in a row of `partials`, from each of ENDS to the next."""
    WIDTH: tl.constexpr = ENDS[len(totals)]
    COLUMN: tl.constexpr = tl.int64 if WIDTH + COLUMNS >= 1 << 31 else tl.int32
    column = tl.program_id(0).to(COLUMN) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(0, rows, ROWS, loop_unroll_factor=2):
        row = first + tl.arange(0, ROWS).to(tl.int64)
        mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
        total += tl.load(partials + row[:, None] * WIDTH + column[None, :], mask, other=0.0)
    sums = tl.sum(total, 0)
    for i in tl.static_range(len(totals)):
        tl.store(totals[i] + (column - ENDS[i]), sums, (column >= ENDS[i]) & (column < ENDS[i + 1]))


def sum_partials(partials: Tensor, totals: Sequence[Tensor]) -> None:
    """Fill `totals`, each in its own dtype. They lie side by side in each row of `partials`."""
    rows, sizes = len(partials), [total.numel() for total in totals]
    # Thin tiles for many rows, so that a few hundred columns still spread over the chip.
    height = 256 if rows > 64 and max(sizes) <= 4096 else 64 if rows > 8 else 8
    launch(
        sum_partials_kernel,
        ceil_div(sum(sizes), TILE // height),
        (partials, tuple(totals)),
        (rows,),
        ((0, *accumulate(sizes)), height, TILE // height),
        num_warps=8,
    )
