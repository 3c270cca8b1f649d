"""`epilogue_matmul` for large inputs on Hopper, where TMA loads and stores the tiles.

Programs are persistent, so a tile's first loads run during the last one's epilogue. The engine
reads zeros past a matrix's end and writes nothing there, so tiles need no masks. An epilogue that
has addends, or that reads one matrix and writes two, gains nothing from this. It cannot write
rows of an odd width, which are stored singly: that pays while reading x is most of the work.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.activations import activate, through_activation
from meshfuse.kernels.matmul.tiles import halve, place_tile
from meshfuse.kernels.runtime.launch import (
    can_describe,
    ceil_div,
    describe,
    is_hopper,
    launch,
    multiprocessors,
)
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials

# Less work would not hide the time that the host takes to describe the matrices.
MIN_MULTIPLIES = 1 << 33
MIN_DEPTH = 256
MAX_ODD_WIDTH = 256
MAX_INPUTS = 2  # as a node update has
# Three steps and the epilogue's quarters of a tile fill half of the shared memory, so that two
# programs share a multiprocessor.
SIDE, STEP, QUARTER = tl.constexpr(128), tl.constexpr(64), tl.constexpr(32)


@triton.jit
def store_quarter(
    matrix: tl.tensor_descriptor,
    value: tl.tensor,
    top: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """For an odd width, `matrix` is a pointer."""
    if WIDTH % 8 == 0:
        matrix.store([top, first], value.to(matrix.dtype))
    else:
        row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, QUARTER)[None, :]
        corner = matrix + (top.to(tl.int64) * WIDTH + first)
        inside = (row < rows - top) & (column < WIDTH - first)
        tl.store(corner + (row * WIDTH + column), value.to(matrix.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def tma_matmul_kernel(
    x: tl.tensor_descriptor,  # Triton takes no tuple of descriptors
    second_x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    second_weight: tl.tensor_descriptor,
    bias: tl.tensor,
    saved: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    side: tl.tensor_descriptor,
    tile_sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTHS: tl.constexpr,
    BY_ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """With BY_ROWS a weight is [width, depth] in memory. DEPTHS are rounded up to whole steps."""
    ACROSS: tl.constexpr = (WIDTH + SIDE - 1) // SIDE
    bands = tl.cdiv(rows, SIDE)
    for tile in tl.range(tl.program_id(0), bands * ACROSS, tl.num_programs(0), flatten=True):
        band, across = place_tile(tl.cast(tile, tl.int32), bands, ACROSS)
        top, left = band.to(tl.int32) * SIDE, across * SIDE
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for step in range(0, DEPTHS[0] + DEPTHS[1], STEP):  # one loop, so that it is one pipeline
            a, b, k = x, weight, step
            if second_x is not None and step >= DEPTHS[0]:
                a, b, k = second_x, second_weight, step - DEPTHS[0]
            right = b.load([left, k]).T if BY_ROWS else b.load([k, left])
            total = tl.dot(a.load([top, k]), right, total)

        quarters = halve(halve((total,)))
        for quarter in tl.static_range(4):
            value, first = quarters[quarter], left + quarter * QUARTER
            column = first + tl.arange(0, QUARTER)
            if bias is not None:
                value += tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)[None, :]
            if side is not None:
                side.store([top, first], value.to(side.dtype))
            if saved is not None:
                pre = saved.load([top, first]).to(tl.float32)
                value = through_activation(value, pre, ACTIVATION, False)[0]
            elif ACTIVATION is not None:
                value = activate(value, ACTIVATION, False)[0]
            store_quarter(out, value, top, first, rows, WIDTH)
            if tile_sums is not None:
                tl.store(tile_sums + band * WIDTH + column, tl.sum(value, 0), column < WIDTH)


def takes(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    out: Tensor,
    saved: Tensor | None,
    side: Tensor | None,
) -> bool:
    # Single stores of two outputs would spill registers.
    is_narrow = out.shape[1] % 8 != 0 and out.shape[1] <= MAX_ODD_WIDTH and side is None
    in_memory = weights if weights[0].stride(1) == 1 else [weight.T for weight in weights]
    matrices = (*inputs, *in_memory, None if is_narrow else out, saved)
    depth = sum(x.shape[1] for x in inputs)
    return (
        len(inputs) <= MAX_INPUTS
        and depth >= MIN_DEPTH
        and out.numel() * depth >= MIN_MULTIPLIES
        and inputs[0].element_size() == out.element_size() == 2
        and (saved is None or side is None)
        and all(matrix is None or can_describe(matrix) for matrix in matrices)
        and is_hopper()
    )


def tma_matmul(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    out: Tensor,
    bias: Tensor | None,
    activation: str | None,
    saved: Tensor | None,
    side: Tensor | None,
    column_sums: Tensor | None,
) -> None:
    (rows, width), by_rows = out.shape, weights[0].stride(1) == 1
    size, step, quarter = SIDE.value, STEP.value, QUARTER.value
    bands, absent = ceil_div(rows, size), [None] * (MAX_INPUTS - len(inputs))
    tile_sums = None if column_sums is None else scratch(out, bands, 1, width)
    lefts = [describe(x, size, step) for x in inputs]
    rights = [describe(w, size, step) if by_rows else describe(w.T, step, size) for w in weights]
    blocks = [
        m if m is None or width % 8 else describe(m, size, quarter) for m in (saved, out, side)
    ]
    depths = [ceil_div(x.shape[1], step) * step for x in inputs] + [0] * len(absent)
    launch(
        tma_matmul_kernel,
        min(bands * ceil_div(width, size), 2 * multiprocessors(out.device)),
        (*lefts, *absent, *rights, *absent, bias, *blocks, tile_sums),
        (rows,),
        (width, tuple(depths), by_rows, activation),
        num_warps=4,
        num_stages=3,
    )
    if tile_sums is not None and column_sums is not None:
        sum_partials(tile_sums, [column_sums])
