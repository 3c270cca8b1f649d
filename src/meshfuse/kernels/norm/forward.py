"""LayerNorm and RMSNorm, with an add before, an add after and a segment sum.

A row stays in registers from its load to its store, unless it is too wide (see `rows`). All
arithmetic is float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.segments import (
    Walk,
    allocate_partials,
    claim_items,
    join_partials,
    store_totals,
)
from meshfuse.kernels.norm.rows import (
    PART,
    load_input,
    load_vector,
    moments,
    offset,
    strides,
    wide_moments,
)
from meshfuse.kernels.runtime.launch import ceil_div, launch, power_of_two
from meshfuse.kernels.runtime.limits import partial_count

# Half of a multiprocessor's registers.
MAX_COLUMNS = 32768
ONE_WAVE = 1 << 20  # elements that a chip takes at once


class Outputs(NamedTuple):
    """Those that are not None are filled."""

    out: Tensor | None
    copy: Tensor | None  # of out, in a second dtype
    sums: Tensor | None
    statistics: Tensor | None  # [rows, 2]: the mean and 1 / std
    pre: Tensor | None  # x + addend


@triton.jit(do_not_specialize=["rows", "partial_count", "count", "member_rows"])
def norm_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    wide: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    pre: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    partial_count: tl.tensor,
    count: tl.tensor,
    member_rows: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    residual_stride: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    SUM_RESIDUAL: tl.constexpr,
    MEAN: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An item is one of the plan's; without `sums`, LANES adjacent rows or one part of a row."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    column = part * COLUMNS + tl.arange(0, COLUMNS)
    across = column[None, None, :]
    inside = across < WIDTH
    if sums is not None:
        item, start, stop = claim_items(items, band, count, ITEMS)
        longest = tl.max(stop - start)
        if member_rows is None:
            scale = load_vector(weight, column, WIDTH, 1.0)[None, None, :]
            shift = load_vector(bias, column, WIDTH, 0.0)[None, None, :]
    else:
        start = (band * ITEMS + tl.arange(0, ITEMS)) * LANES
        stop = tl.minimum(start + LANES, rows)
        longest = LANES
    totals = tl.zeros((ITEMS, LANES, COLUMNS), tl.float32)
    for step in range(0, longest, LANES):
        position = start[:, None] + step + tl.arange(0, LANES)[None, :]
        live = position < stop[:, None]
        row = (position if sums is None else tl.load(order + position, live, other=0)).to(tl.int64)
        down, mask = row[:, :, None], live[:, :, None] & inside
        stored = load_input(x, addend, down, across, mask, x_stride, addend_stride, WIDTH)
        if pre is not None:
            tl.store(pre + down * WIDTH + across, stored, mask)
        if residual is not None:
            skipped = tl.load(
                residual + offset(down, residual_stride, WIDTH) + across, mask, other=0.0
            )
        if wide is None:
            values, mean, variance = moments(stored, inside, WIDTH, CENTRE)
        else:
            mean, variance = tl.load(wide + 2 * row), tl.load(wide + 2 * row + 1)
            values = stored - mean[:, :, None]
        rstd = tl.rsqrt(variance + EPS)
        if member_rows is not None:
            own = (down.to(tl.int32) // member_rows).to(tl.int64) * WIDTH + across
            scale, shift = tl.load(weight + own, mask).to(tl.float32), 0.0
            if bias is not None:
                shift = tl.load(bias + own, mask).to(tl.float32)
        elif sums is None:  # late, to spare registers; in the tile's shape, to share its layout
            scale = load_vector(weight, across.broadcast_to(mask.shape), WIDTH, 1.0)
            shift = load_vector(bias, across.broadcast_to(mask.shape), WIDTH, 0.0)
        normed = values * rstd[:, :, None] * scale + shift
        result = normed if residual is None else normed + skipped.to(tl.float32)
        if out is not None:
            tl.store(out + down * WIDTH + across, result, mask)
        if copy is not None:
            tl.store(copy + down * WIDTH + across, result, mask)
        if statistics is not None:
            tl.store(statistics + 2 * row, mean, live & (part == 0))
            tl.store(statistics + 2 * row + 1, rstd, live & (part == 0))
        totals += tl.where(live[:, :, None], result if SUM_RESIDUAL else normed, 0.0)
    if sums is not None:
        store_totals(
            sums,
            partials,
            totals,
            band,
            item,
            stop - start,
            partial_count,
            count,
            column,
            WIDTH,
            MEAN,
        )


def choose_walk(rows: int, columns: int, bytes_a_column: int, summed: bool) -> Walk:
    if summed:
        # Segments are short: two rows at a time waste few lanes, and one warp needs no barrier.
        return Walk(min(max(1, 256 // columns), 32), lanes=2, warps=max(1, columns // 512))
    if columns <= 1024 and rows * columns <= ONE_WAVE:  # bound by latency, to which barriers add
        return Walk(items=1, lanes=min(max(1, 512 // columns), 128), warps=1)
    # Sixteen elements a thread, or more where fewer warps make for more rows in flight.
    warps = max(4, columns // 512) if columns <= 4096 else columns // 1024
    if columns > 8192 and bytes_a_column == 2:
        warps //= 2
    return Walk(items=1, lanes=min(max(1, 2048 // columns), 128), warps=warps)


def norm(
    outputs: Outputs,
    x: Tensor,
    eps: float,
    centre: bool,
    *,
    addend: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    order: Tensor | None = None,
    items: Tensor | None = None,
    sum_residual: bool = False,
    mean: bool = False,
    members: int = 1,
) -> None:
    """`order` and `items` are a plan's, for `outputs.sums`.

    The rows are those of `members` equal parts, each with its own row of `weight` and `bias`.
    """
    rows, width = x.shape
    columns, wide = power_of_two(width), None
    if columns > MAX_COLUMNS // (1 if residual is None and addend is None else 2):
        columns, wide = PART.value, wide_moments(x, addend, centre)
    bytes_a_column = sum(t.element_size() for t in (x, addend, residual) if t is not None)
    walk = choose_walk(rows, columns, bytes_a_column, items is not None)
    partials = None if items is None else allocate_partials(x)
    count = ceil_div(rows, walk.lanes) if items is None else items.shape[0]
    launch(
        norm_kernel,
        ceil_div(count, walk.items) * ceil_div(width, columns),
        (x, addend, weight, bias, residual, order, items, wide, *outputs, partials),
        (
            rows,
            partial_count(rows),
            count,
            rows // members if members > 1 else None,
            *strides(x, addend, residual),
        ),
        (eps, width, centre, sum_residual, mean, walk.items, walk.lanes, columns),
        num_warps=walk.warps,
    )
    if partials is not None and items is not None and outputs.sums is not None:
        join_partials(partials, items, outputs.sums, "mean" if mean else "sum")
