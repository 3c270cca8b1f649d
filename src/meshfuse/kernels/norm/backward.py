"""The norm's backward, in one pass wherever a row fits in registers beside its column sums.

Programs are persistent. Each keeps its share of the column sums, and `columns` adds the shares in a
fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.norm import few_rows
from meshfuse.kernels.norm.rows import (
    USUAL,
    input_gradient,
    load_tile,
    load_vector,
    offset,
    strides,
    wide_projections,
)
from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors, power_of_two
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials

# Floats that a program can keep, of a multiprocessor's 65,536 registers.
MAX_FLOATS = 52 * 1024
MAX_SUM_FLOATS = 32 * 1024  # of them for column sums, when the row is not held
# Bytes of rows that may wait in shared memory, on every chip.
MAX_PREFETCH = 84 * 1024
# A row wider than this is held as several tiles, which wastes no registers on a power of two.
TILE = 2048


class Gradients(NamedTuple):
    """Those that are not None are filled."""

    x: Tensor | None
    copy: Tensor | None  # of x's, in a second dtype
    total: Tensor | None  # grad_out + grad_sums[index]
    weight: Tensor | None
    bias: Tensor | None
    x_sum: Tensor | None  # the column sums of x's: the gradient of a bias that was added to x


class Sweep(NamedTuple):
    """A program takes `rows` rows of `tiles` times `columns` at each step."""

    rows: int
    tiles: int
    columns: int
    warps: int
    stages: int
    programs: int  # for each band of columns
    held: bool = True  # whether a row stays in registers, or comes from the cache a second time


@triton.jit
def add_each(sums: tl.tuple, terms: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for tile in tl.static_range(len(sums)):
        updated += (sums[tile] + terms[tile],)
    return updated


@triton.jit
def store_sums(target: tl.tensor, sums: tl.tuple, column: tl.tensor, WIDTH: tl.constexpr) -> None:
    for tile in tl.static_range(len(sums)):
        across = column + tile * column.shape[1]
        tl.store(target + across, tl.sum(sums[tile], 0, keep_dims=True), across < WIDTH)


@triton.jit(do_not_specialize=["rows", "members"])
def norm_backward_kernel(
    grad_out: tl.tensor,
    grad_sums: tl.tensor,
    index: tl.tensor,
    grad_pre: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    wide: tl.tensor,
    grad_x: tl.tensor,
    copy: tl.tensor,
    grad_total: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    members: tl.tensor,
    out_stride: tl.tensor,
    sums_stride: tl.tensor,
    pre_stride: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    OF_WEIGHT: tl.constexpr,
    OF_BIAS: tl.constexpr,
    OF_X: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """The flags OF_... say which column sums are wanted. Tuples have an entry for each tile."""
    ACROSS: tl.constexpr = (WIDTH + TILES * COLUMNS - 1) // (TILES * COLUMNS)
    program, programs = tl.program_id(0) // ACROSS, tl.num_programs(0) // ACROSS
    column = tl.program_id(0) % ACROSS * (TILES * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    begin, end = 0, rows
    if members is not None:  # each has programs, a weight and column sums of its own
        member, program, programs = program % members, program // members, programs // members
        begin, end = member * (rows // members), (member + 1) * (rows // members)
        weight += member * WIDTH
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    lanes = column.broadcast_to(zeros.shape)  # the weight shares the tile's layout
    scales: tl.tuple = ()
    weight_sums: tl.tuple = ()
    for tile in tl.static_range(TILES):
        scales += (load_vector(weight, lanes + tile * COLUMNS, WIDTH, 1.0),)
        weight_sums += (zeros,)
    bias_sums, x_sums = weight_sums, weight_sums
    for first in tl.range(begin + program * ROWS, end, programs * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        live, down = row < end, row[:, None]
        mean = tl.load(statistics + 2 * row, live, other=0.0)[:, None]
        rstd = tl.load(statistics + 2 * row + 1, live, other=0.0)[:, None]
        starts: tl.tuple = (x + offset(down, x_stride, WIDTH),)
        if grad_out is not None:
            starts += (grad_out + offset(down, out_stride, WIDTH),)
        if grad_sums is not None:
            segment = tl.load(index + row, live, other=0).to(tl.int64)[:, None]
            starts += (grad_sums + offset(segment, sums_stride, WIDTH),)

        units: tl.tuple = ()
        grads: tl.tuple = ()
        products: tl.tuple = ()
        for tile in tl.static_range(TILES):
            across = column + tile * COLUMNS
            unit, grad = load_tile(starts, across, live[:, None], mean, rstd, WIDTH, USUAL)
            if grad_total is not None:
                tl.store(grad_total + down * WIDTH + across, grad, live[:, None] & (across < WIDTH))
            units, grads, products = units + (unit,), grads + (grad,), products + (grad * unit,)
            scale = (
                scales[tile] if HELD else load_vector(weight, lanes + tile * COLUMNS, WIDTH, 1.0)
            )
            if tile == 0:
                plain, along = grad * scale, products[tile] * scale
            else:
                plain, along = plain + grad * scale, along + products[tile] * scale
        weight_sums, bias_sums = add_each(weight_sums, products), add_each(bias_sums, grads)

        if wide is None:
            plain = tl.sum(plain, 1, keep_dims=True) / WIDTH
            along = tl.sum(along, 1, keep_dims=True) / WIDTH
        else:
            plain = tl.load(wide + 2 * row, live, other=0.0)[:, None]
            along = tl.load(wide + 2 * row + 1, live, other=0.0)[:, None]

        results: tl.tuple = ()
        for tile in tl.static_range(TILES):
            across = column + tile * COLUMNS
            mask = live[:, None] & (across < WIDTH)
            if HELD:
                unit, grad = units[tile], grads[tile] * scales[tile]
            else:  # the policies also keep the compiler from merging these loads with the first
                unit, grad = load_tile(
                    starts, across, live[:, None], mean, rstd, WIDTH, "evict_first"
                )
                grad *= load_vector(weight, lanes + tile * COLUMNS, WIDTH, 1.0, "evict_last")
            grad = input_gradient(grad, unit, plain, along, rstd, WIDTH, CENTRE)
            if grad_pre is not None:
                grad += tl.load(
                    grad_pre + offset(down, pre_stride, WIDTH) + across, mask, other=0.0
                ).to(tl.float32)
            if grad_x is not None:
                tl.store(grad_x + down * WIDTH + across, grad, mask)
            if copy is not None:
                tl.store(copy + down * WIDTH + across, grad, mask)
            results += (grad,)
        x_sums = add_each(x_sums, results)

    length, share = WIDTH, program.to(tl.int64) * ((OF_WEIGHT + OF_BIAS + OF_X) * WIDTH)
    if members is not None:
        length, share = members * WIDTH, share * members + member * WIDTH
    if OF_WEIGHT:
        store_sums(partials + share, weight_sums, column, WIDTH)
    if OF_BIAS:
        store_sums(partials + share + OF_WEIGHT * length, bias_sums, column, WIDTH)
    if OF_X:
        store_sums(partials + share + (OF_WEIGHT + OF_BIAS) * length, x_sums, column, WIDTH)


def _narrow_sweep(rows: int, columns: int, processors: int) -> tuple[int, int, int]:
    """The rows a step, the warps, and the most programs."""
    if columns <= 512 and rows * columns <= 8192 * processors:
        # With few steps each, more programs would write more partial sums than they read.
        return min(1024 // columns, 128), 4, processors
    if columns < 256:
        return min(2048 // columns, 128), 4, 2 * processors
    return 2, columns // 256, processors * 2048 // columns


def choose_sweep(rows: int, width: int, sums: int, bytes_a_column: int, processors: int) -> Sweep:
    """Sixteen elements a thread where it can, and eight warps on each multiprocessor."""
    columns, padded = power_of_two(width), TILE * ceil_div(width, TILE)
    floats = padded * (3 + sums)  # the input, the gradient, the weight and the sums
    if columns <= TILE:
        lanes, warps, programs = _narrow_sweep(rows, columns, processors)
    elif columns == 2 * TILE and sums <= 2:
        lanes, columns, warps = 1, TILE // 2, 4
        programs = processors * (2 if rows > 12 * processors else 1)
    elif floats <= MAX_FLOATS:
        lanes, columns, warps, programs = 1, TILE, 8, processors
    elif padded * max(sums, 2) <= MAX_SUM_FLOATS:
        return Sweep(1, padded // TILE, TILE, 8, 1, min(rows, processors), held=False)
    else:
        # Bands. Odd rows are read an element at a time, so more of them must be in flight.
        columns, stages, resident = (TILE // 2, 1, 12) if width % 8 else (TILE, 3, 4)
        programs = max(1, resident * processors // ceil_div(width, columns))
        return Sweep(1, 1, columns, 4, stages, min(ceil_div(rows, 16), programs))
    tiles = ceil_div(width, columns)
    in_flight = min(
        MAX_PREFETCH // (lanes * tiles * columns * bytes_a_column), 3 if bytes_a_column <= 4 else 2
    )
    return Sweep(lanes, tiles, columns, warps, 1 + in_flight, min(ceil_div(rows, lanes), programs))


def norm_backward(
    gradients: Gradients,
    x: Tensor,
    statistics: Tensor,
    centre: bool,
    *,
    weight: Tensor | None = None,
    grad_out: Tensor | None = None,
    grad_sums: Tensor | None = None,
    index: Tensor | None = None,
    grad_pre: Tensor | None = None,
    members: int = 1,
) -> None:
    """`grad_pre` is what reaches x from its other readers. A wide row needs `grad_out`.

    The weight and the column sums have a row for each of the `members`, whose rows are not wide.
    """
    rows, width = x.shape
    is_plain = grad_sums is None and gradients.total is None and gradients.x_sum is None
    if is_plain and members == 1 and grad_out is not None and few_rows.takes(rows, width):
        inputs = (grad_out, grad_pre, x, statistics, weight)
        few_rows.backward(*inputs, (*gradients[:2], gradients.weight, gradients.bias), centre)
        return
    totals = [total for total in gradients[3:] if total is not None]
    streams = (grad_out, grad_sums, grad_pre, x)
    bytes_a_column = sum(stream.element_size() for stream in streams if stream is not None)
    sweep = choose_sweep(rows, width, len(totals), bytes_a_column, multiprocessors(x.device))
    programs = sweep.programs if members == 1 else max(sweep.programs // members, 1)
    bands, wide = ceil_div(width, sweep.tiles * sweep.columns), None
    if bands > 1:
        assert grad_out is not None
        wide = wide_projections(grad_out, x, statistics, weight)
    partials = scratch(x, programs, len(totals), members * width) if totals else None
    operands = (grad_out, grad_sums, index, grad_pre, x, statistics, weight, wide)
    wanted = (int(total is not None) for total in gradients[3:])
    shape = (sweep.rows, sweep.tiles, sweep.columns, sweep.stages, sweep.held)
    launch(
        norm_backward_kernel,
        programs * members * bands,
        (*operands, *gradients[:3], partials),
        (rows, members if members > 1 else None, *strides(*streams)),
        (width, centre, *wanted, *shape),
        num_warps=sweep.warps,
    )
    if partials is not None:
        sum_partials(partials, totals)
