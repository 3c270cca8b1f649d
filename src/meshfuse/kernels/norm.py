"""LayerNorm and RMSNorm with a residual and a segment sum, one pass each way.

A row stays in registers from its load to its store, and all arithmetic is float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.columns import sum_partials
from meshfuse.kernels.launch import ceil_div, launch, multiprocessors, power_of_two, row_stride
from meshfuse.kernels.limits import piece_count
from meshfuse.kernels.replay import scratch
from meshfuse.kernels.segments import Walk, allocate_pieces, claim_items, join_pieces, store_totals


class Sweep(NamedTuple):
    """The backward kernel's shape: rows a step, and programs per multiprocessor."""

    rows: int
    warps: int
    stages: int
    occupancy: int


@triton.jit
def load_vector(
    vector: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, ABSENT: tl.constexpr
) -> tl.tensor:
    if vector is None:
        values = tl.full(column.shape, ABSENT, tl.float32)
    else:
        values = tl.load(vector + column, column < WIDTH, other=0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows", "piece_count", "count"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    pieces: tl.tensor,
    rows: tl.tensor,
    piece_count: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    CENTRE: tl.constexpr,
    SUM_RESIDUAL: tl.constexpr,
    MEAN: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `sums`, an item is one of the plan's; without, it is LANES adjacent rows."""
    column = tl.arange(0, COLUMNS)
    inside = (column < WIDTH)[None, None, :]
    if sums is not None:
        item, start, stop = claim_items(items, count, ITEMS)
        longest = tl.max(stop - start)
    else:
        start = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)) * LANES
        stop = tl.minimum(start + LANES, rows)
        longest = LANES
    scale = load_vector(weight, column, WIDTH, 1.0)[None, None, :]
    shift = load_vector(bias, column, WIDTH, 0.0)[None, None, :]
    totals = tl.zeros((ITEMS, LANES, COLUMNS), tl.float32)
    for step in range(0, longest, LANES):
        position = start[:, None] + step + tl.arange(0, LANES)[None, :]
        live = position < stop[:, None]
        row = (position if sums is None else tl.load(order + position, live, other=0)).to(tl.int64)
        down, across, mask = row[:, :, None], column[None, None, :], live[:, :, None] & inside
        values = tl.load(x + down * X_STRIDE + across, mask, other=0.0).to(tl.float32)
        if residual is not None:
            skipped = tl.load(residual + down * RESIDUAL_STRIDE + across, mask, other=0.0)
        if CENTRE:
            mean = tl.sum(values, 2) / WIDTH
            values = tl.where(inside, values - mean[:, :, None], 0.0)
        rstd = tl.rsqrt(tl.sum(values * values, 2) / WIDTH + EPS)
        normed = values * rstd[:, :, None] * scale + shift
        result = normed if residual is None else normed + skipped.to(tl.float32)
        if out is not None:
            tl.store(out + down * WIDTH + across, result, mask)
        if copy is not None:
            tl.store(copy + down * WIDTH + across, result, mask)
        if statistics is not None:
            tl.store(statistics + 2 * row, mean if CENTRE else 0.0, live)
            tl.store(statistics + 2 * row + 1, rstd, live)
        totals += tl.where(live[:, :, None], result if SUM_RESIDUAL else normed, 0.0)
    if sums is not None:
        store_totals(
            sums, pieces, totals, item, stop - start, piece_count, count, column, WIDTH, MEAN
        )


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad_out: tl.tensor,
    grad_sums: tl.tensor,
    index: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    grad_total: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SUMS_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Persistent: each program keeps its share of the three column sums in registers."""
    column = tl.arange(0, COLUMNS)[None, :]
    inside = column < WIDTH
    scale = load_vector(weight, column, WIDTH, 1.0)
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    x_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    program = tl.program_id(0)
    for first in tl.range(program * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        live = row < rows
        down, mask = row[:, None], live[:, None] & inside
        values = tl.load(x + down * X_STRIDE + column, mask, other=0.0).to(tl.float32)
        grad = tl.zeros((ROWS, COLUMNS), tl.float32)
        if grad_out is not None:
            grad = tl.load(grad_out + down * OUT_STRIDE + column, mask, other=0.0).to(tl.float32)
        if grad_sums is not None:
            segment = tl.load(index + row, live, other=0).to(tl.int64)[:, None]
            spread = tl.load(grad_sums + segment * SUMS_STRIDE + column, mask, other=0.0)
            grad += spread.to(tl.float32)
        if grad_total is not None:
            tl.store(grad_total + down * WIDTH + column, grad, mask)
        mean = tl.load(statistics + 2 * row, live, other=0.0)[:, None]
        rstd = tl.load(statistics + 2 * row + 1, live, other=0.0)[:, None]
        unit = tl.where(inside, (values - mean) * rstd, 0.0)
        weight_sum += grad * unit
        bias_sum += grad
        grad *= scale
        along_unit = tl.sum(grad * unit, 1, keep_dims=True) / WIDTH
        if CENTRE:
            grad -= tl.sum(grad, 1, keep_dims=True) / WIDTH
        grad = (grad - unit * along_unit) * rstd
        x_sum += grad
        tl.store(grad_x + down * WIDTH + column, grad, mask)
    partials += program * 3 * WIDTH + column
    tl.store(partials, tl.sum(weight_sum, 0, keep_dims=True), inside)
    tl.store(partials + WIDTH, tl.sum(bias_sum, 0, keep_dims=True), inside)
    tl.store(partials + 2 * WIDTH, tl.sum(x_sum, 0, keep_dims=True), inside)


def choose_walk(columns: int, summed: bool) -> Walk:
    if summed:
        # Segments are short: two rows at a time waste few lanes, and one warp needs no barrier.
        return Walk(min(max(1, 256 // columns), 32), lanes=2, warps=max(1, columns // 512))
    return Walk(items=1, lanes=min(max(1, 2048 // columns), 128), warps=4)


def choose_sweep(columns: int) -> Sweep:
    # Sixteen elements a thread, and eight warps a multiprocessor with two steps in flight.
    warps = max(1, columns // 512)
    return Sweep(min(max(1, 512 // columns), 32), warps, stages=3, occupancy=8 // warps)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    order: Tensor | None,
    items: Tensor | None,
    out: Tensor | None,
    copy: Tensor | None,
    statistics: Tensor | None,
    sums: Tensor | None,
    eps: float,
    centre: bool,
    sum_residual: bool,
    mean: bool,
) -> None:
    """Fill those of `out`, `copy`, `statistics` [rows, 2] and `sums` that are given."""
    rows, width = x.shape
    columns = power_of_two(width)
    walk = choose_walk(columns, sums is not None)
    pieces = None if items is None else allocate_pieces(x)
    count = ceil_div(rows, walk.lanes) if items is None else items.shape[0]
    layout = (width, x.stride(0), row_stride(residual))
    launch(
        norm_kernel,
        (ceil_div(count, walk.items), 1),
        (x, weight, bias, residual, order, items, out, copy, statistics, sums, pieces),
        (rows, piece_count(rows), count),
        (eps, *layout, centre, sum_residual, mean, walk.items, walk.lanes, columns),
        num_warps=walk.warps,
    )
    if pieces is not None and items is not None and sums is not None:
        join_pieces(pieces, items, sums, mean)


def norm_backward(
    grad_out: Tensor | None,
    grad_sums: Tensor | None,
    index: Tensor | None,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    grad_x: Tensor,
    grad_total: Tensor | None,
    column_sums: Sequence[Tensor],
    centre: bool,
) -> None:
    """Fill `grad_x`, `grad_total` and the three `column_sums`."""
    rows, width = x.shape
    columns = power_of_two(width)
    sweep = choose_sweep(columns)
    programs = min(ceil_div(rows, sweep.rows), sweep.occupancy * multiprocessors(x.device))
    partials = scratch(x, programs, 3, width)
    layout = (width, row_stride(grad_out), row_stride(grad_sums), x.stride(0))
    launch(
        norm_backward_kernel,
        (programs, 1),
        (grad_out, grad_sums, index, x, statistics, weight, grad_x, grad_total, partials),
        (rows,),
        (*layout, centre, sweep.rows, columns, sweep.stages),
        num_warps=sweep.warps,
    )
    sum_partials(partials, column_sums)
