"""The last step of a parameter's gradient: add up the partial sums that programs left."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.norm.rows import place_columns
from meshfuse.kernels.runtime.launch import ceil_div, launch

TILE = 4096


@triton.jit(do_not_specialize=["rows"])
def sum_partials_kernel(
    partials: tl.tensor,
    totals: tl.tuple,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    which, column = place_columns(WIDTH, COLUMNS)
    partials += which.to(tl.int64) * WIDTH + column[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(0, rows, ROWS, loop_unroll_factor=2):
        row = first + tl.arange(0, ROWS).to(tl.int64)
        mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
        total += tl.load(partials + row[:, None] * (len(totals) * WIDTH), mask, other=0.0)
    sums = tl.sum(total, 0)
    for i in tl.static_range(len(totals)):
        tl.store(totals[i] + column, sums, (column < WIDTH) & (which == i))


def sum_partials(partials: Tensor, totals: Sequence[Tensor]) -> None:
    """Fill `totals[i]`, in its own dtype, with the sum of `partials[:, i]` [rows, width]."""
    rows, count, width = partials.shape
    # Thin tiles for many rows, so that a few hundred columns still spread over the chip.
    height = 256 if rows > 64 and width <= 4096 else 64 if rows > 8 else 8
    launch(
        sum_partials_kernel,
        count * ceil_div(width, TILE // height),
        (partials, tuple(totals)),
        (rows,),
        (width, height, TILE // height),
        num_warps=8,
    )
