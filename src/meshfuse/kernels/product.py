"""A sum of matrix products with an epilogue: bias, gathered or dense addends, and an activation.

Forward:   pre = sum(x W^T) + bias + sum(addend[index]),  out = act(pre)
Backward:  out = (grad W) * act'(saved),                  side = act(saved)
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.activations import activate
from meshfuse.kernels.columns import sum_partials
from meshfuse.kernels.launch import ceil_div, has_async_products, launch, power_of_two
from meshfuse.kernels.replay import scratch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Small enough for two programs on a multiprocessor: one's epilogue hides behind the other's loop.
# Before Hopper the operands pass through registers too, and this would spill.
MAX_REGISTERS = 128


@triton.jit
def accumulate(
    total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    LAYOUTS: tl.constexpr,
    WHICH: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """total + x[row] @ weight[column].T. A layout is the depth, x's stride and the weight's two."""
    DEPTH: tl.constexpr = LAYOUTS[WHICH][0]
    for first in range(0, DEPTH, STEP):
        k = first + tl.arange(0, STEP)
        left = x + row[:, None] * LAYOUTS[WHICH][1] + k[None, :]
        right = weight + column[None, :] * LAYOUTS[WHICH][2] + k[:, None] * LAYOUTS[WHICH][3]
        if RAGGED or DEPTH % STEP != 0:
            a = tl.load(left, (k < DEPTH)[None, :], other=0.0)
            b = tl.load(right, (k < DEPTH)[:, None] & (column < WIDTH)[None, :], other=0.0)
        else:
            a, b = tl.load(left), tl.load(right)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def load_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    source = matrix + row[:, None] * STRIDE + column[None, :]
    values = tl.load(source, (column < WIDTH)[None, :], other=0.0) if RAGGED else tl.load(source)
    return values.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    bias: tl.tensor,
    addends: tl.tuple,
    indices: tl.tuple,
    saved: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    tile_sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUTS: tl.constexpr,
    ADDEND_STRIDES: tl.constexpr,
    GATHERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Adjacent programs share their rows, so the inputs come from memory once.
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    RAGGED: tl.constexpr = WIDTH % COLUMNS != 0
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float32
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    left = tl.program_id(0) % ACROSS * COLUMNS
    target = band * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(target, rows - 1)  # rows past the end repeat the last and are not stored

    sources: tl.tuple = ()
    for i in tl.static_range(len(ADDEND_STRIDES)):
        if i < GATHERS:
            sources += (tl.load(indices[i] + row).to(tl.int64),)
        else:
            sources += (row,)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    column = left + tl.arange(0, COLUMNS)
    for i in tl.static_range(len(LAYOUTS)):
        total = accumulate(
            total, inputs[i], weights[i], row, column, LAYOUTS, i, WIDTH, RAGGED, STEP
        )

    # The epilogue takes half of the tile at a time, which keeps it within MAX_REGISTERS.
    halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
    for half in tl.static_range(2):
        value = halves[half]
        part = left + half * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        offset = target[:, None] * WIDTH + part[None, :]
        mask = (target < rows)[:, None]
        if RAGGED:
            mask &= (part < WIDTH)[None, :]
        if bias is not None:
            value += tl.load(bias + part, part < WIDTH, other=0.0).to(tl.float32)[None, :]
        for i in tl.static_range(len(ADDEND_STRIDES)):
            value += load_rows(addends[i], sources[i], part, ADDEND_STRIDES[i], WIDTH, RAGGED)
        if saved is not None:
            extra, slope = activate(
                load_rows(saved, row, part, WIDTH, WIDTH, RAGGED), ACTIVATION, PRECISE
            )
            # ReLU selects, as in eager: an infinite gradient times zero would be NaN.
            value = tl.where(slope > 0, value, 0.0) if ACTIVATION == "relu" else value * slope
        else:
            extra = value
            if ACTIVATION is not None:
                value, _ = activate(value, ACTIVATION, PRECISE)
        if side is not None:
            tl.store(side + offset, extra.to(side.dtype.element_ty), mask)
        tl.store(out + offset, value.to(out.dtype.element_ty), mask)
        if tile_sums is not None:
            column_sum = tl.sum(tl.where(mask, value, 0.0), 0)
            tl.store(tile_sums + band * WIDTH + part, column_sum, part < WIDTH)


def choose_tile(width: int, depth: int, element_size: int, outputs: int) -> Tile:
    columns = min(max(power_of_two(width), 32), 128)
    if element_size == 4:
        return Tile(64, min(columns, 64), 16, warps=4, stages=3)
    step = min(max(power_of_two(depth), 16), 64)
    if depth <= 128:  # bound by memory: more, smaller programs
        return Tile(64, columns, step, warps=4, stages=2)
    if outputs > 1:  # stores delay the loads, so the pipeline is cut finer
        return Tile(128, columns, 32, warps=8, stages=6)
    return Tile(128, columns, step, warps=8, stages=3)


def product(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    out: Tensor,
    *,
    bias: Tensor | None = None,
    addends: Sequence[Tensor] = (),
    indices: Sequence[Tensor] = (),
    activation: str | None = None,
    saved: Tensor | None = None,
    side: Tensor | None = None,
    column_sums: Tensor | None = None,
) -> None:
    """Fill `out`, `side` and `column_sums`. The first addends are gathered, one for each index."""
    rows, width = out.shape
    layouts = tuple(
        (x.shape[1], x.stride(0), *weight.stride())
        for x, weight in zip(inputs, weights, strict=True)
    )
    depth = max(layout[0] for layout in layouts)
    tile = choose_tile(width, depth, inputs[0].element_size(), 1 if side is None else 2)
    bands = ceil_div(rows, tile.rows)
    tile_sums = None if column_sums is None else scratch(out, bands, 1, width)
    operands = (tuple(inputs), tuple(weights), bias, tuple(addends) or None, tuple(indices) or None)
    strides = tuple(addend.stride(0) for addend in addends)
    launch(
        product_kernel,
        (bands * ceil_div(width, tile.columns), 1),
        (*operands, saved, out, side, tile_sums),
        (rows,),
        (width, layouts, strides, len(indices), activation, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=MAX_REGISTERS if has_async_products() else None,
    )
    if tile_sums is not None and column_sums is not None:
        sum_partials(tile_sums, [column_sums])
