"""The gradient through an activation and the bias's gradient, in one pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.activations import through_activation
from meshfuse.kernels.norm.rows import offset, strides
from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors, power_of_two
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials


class Block(NamedTuple):
    """A program takes `steps` tiles, one below the other."""

    rows: int
    columns: int
    steps: int
    warps: int


@triton.jit(do_not_specialize=["rows", "steps"])
def activation_backward_kernel(
    grad: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    grad_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (PADDED + COLUMNS - 1) // COLUMNS
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float32
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(steps, loop_unroll_factor=2):
        row = (band * steps + step) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        value = tl.load(grad + offset(row, grad_stride, WIDTH) + column, mask, other=0.0)
        value = value.to(tl.float32)
        if ACTIVATION is not None:
            pre = tl.load(saved + row * WIDTH + column, mask, other=0.0).to(tl.float32)
            value, _ = through_activation(value, pre, ACTIVATION, PRECISE)
        tl.store(out + row * PADDED + column, value, (row < rows) & (column < PADDED))
        total += value
    if sums is not None:
        tl.store(sums + band * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


def choose_block(rows: int, width: int, processors: int) -> Block:
    if rows <= 1024:  # thin strips of all the rows, so that there are no partial sums
        height = min(max(power_of_two(rows), 16), 128)
        columns, warps = (16, 8) if height == 128 else (32, 4)
        return Block(height, columns, max(ceil_div(rows, height), 1), warps)
    height, columns = (8, 256) if width % 8 else (32, 64)  # odd rows are read an element at a time
    tiles = ceil_div(rows, height) * ceil_div(width, columns)
    return Block(height, columns, min(max(tiles // (4 * processors), 4), 32), warps=4)


def activation_backward(
    grad: Tensor, saved: Tensor | None, activation: str | None, out: Tensor, sums: Tensor | None
) -> None:
    """out = grad * act'(saved), with zeros in any further columns; `sums` are its columns'."""
    (rows, width), padded = grad.shape, out.shape[1]
    block = choose_block(rows, width, multiprocessors(out.device))
    bands = max(ceil_div(rows, block.rows * block.steps), 1)
    partials = sums if sums is None or bands == 1 else scratch(out, bands, 1, width)
    launch(
        activation_backward_kernel,
        bands * ceil_div(padded, block.columns),
        (grad, saved, out, partials),
        (rows, block.steps, *strides(grad)),
        (width, padded, activation, block.rows, block.columns),
        num_warps=block.warps,
    )
    if sums is not None and partials is not None and bands > 1:
        sum_partials(partials, [sums])
