"""Keeping NaN in a table's ungathered rows out of its weight's gradient, `grad.T @ table`.

Such a row has a gradient of zero, but 0 * NaN is NaN. Setting those rows to zero would copy the
table in every step. Instead cuBLAS multiplies it as it is, and a tile of the result is computed
again, without those rows, only if it holds NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch

SIDE = tl.constexpr(32)  # small, since a tile's program goes through all rows


@triton.jit(do_not_specialize=["rows", "first_item", "segments"])
def ungathered_kernel(
    product: tl.tensor,
    grad: tl.tensor,
    table: tl.tensor,
    is_gathered: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    first_item: tl.tensor,
    segments: tl.tensor,
    grad_stride: tl.tensor,
    table_stride: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (DEPTH + SIDE - 1) // SIDE
    n = tl.program_id(0) // ACROSS * SIDE + tl.arange(0, SIDE)
    k = tl.program_id(0) % ACROSS * SIDE + tl.arange(0, SIDE)
    offsets = n[:, None].to(tl.int64) * DEPTH + k[None, :]
    inside = (n < WIDTH)[:, None] & (k < DEPTH)[None, :]
    total = tl.load(product + offsets, inside, other=0).to(tl.float32)
    if tl.sum((total != total).to(tl.int32)) > 0:
        total = tl.zeros_like(total)
        for first in range(0, rows, STEP):
            row = (first + tl.arange(0, STEP)).to(tl.int64)[:, None]
            if items is None:
                is_read = tl.load(is_gathered + row, row < rows, other=0) != 0
            else:  # whether the row's segment stops after it starts
                item = items + 4 * (first_item + row % segments)
                is_read = (row < rows) & (tl.load(item + 3) > tl.load(item))
            left = tl.load(grad + row * grad_stride + n, (row < rows) & (n < WIDTH), other=0)
            right = tl.load(table + row * table_stride + k, is_read & (k < DEPTH), other=0)
            total += tl.dot(tl.trans(left), right, input_precision="ieee")
    tl.store(out + offsets, total, inside)


def leave_out_ungathered(
    product: Tensor, grad: Tensor, table: Tensor, gathered: Tensor, segments: int, out: Tensor
) -> None:
    """`product` and `out` are contiguous, and the rows of `grad` and `table` are dense.

    `gathered` is a mask of the rows, or the work items of the gather's plan, with so many segments.
    """
    marks = (gathered, None) if gathered.dtype == torch.bool else (None, gathered)
    width, depth = out.shape
    launch(
        ungathered_kernel,
        ceil_div(width, SIDE.value) * ceil_div(depth, SIDE.value),
        (product, grad, table, *marks, out),
        (len(table), len(gathered) - segments, segments, grad.stride(0), table.stride(0)),
        (width, depth, 32 if table.itemsize == 4 else 128),  # longer steps spill in float32
    )
