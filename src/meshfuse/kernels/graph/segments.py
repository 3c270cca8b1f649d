"""Sums over the work items of an index plan (see `plan`), without atomics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.plan import CHUNK
from meshfuse.kernels.graph.pointwise import maximum, reduce_max
from meshfuse.kernels.norm.rows import place_columns
from meshfuse.kernels.runtime.launch import ceil_div, launch, power_of_two
from meshfuse.kernels.runtime.limits import partial_count
from meshfuse.kernels.runtime.replay import scratch

MAX_COLUMNS = 1024  # wider rows are split over programs
JOINED_CHUNKS = 16


class Walk(NamedTuple):
    """A program's tile: `items` work items, `lanes` rows of each at a time."""

    items: int
    lanes: int
    warps: int


@triton.jit
def claim_items(
    items: tl.tensor, band: tl.tensor, count: tl.tensor, ITEMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The band's items, and their ranges of sorted positions, each [ITEMS]."""
    # Indices are loaded at their own rank: a trailing axis of one would repeat every load.
    item = tl.cast(band, tl.int64) * ITEMS + tl.arange(0, ITEMS)
    start = tl.load(items + 4 * item, item < count, other=0)
    stop = tl.load(items + 4 * item + 1, item < count, other=0)
    return item, start, stop


@triton.jit
def store_totals(
    sums: tl.tensor,
    partials: tl.tensor,
    lane_totals: tl.tensor,
    band: tl.tensor,
    item: tl.tensor,
    length: tl.tensor,
    partial_count: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """Write each item's total: a partial's to `partials`, a segment's to `sums`."""
    total = tl.sum(lane_totals, 1)
    item, length, column = item[:, None], length[:, None], column[None, :]
    is_partial = item < partial_count
    if band * item.shape[0] < partial_count:
        tl.store(
            partials + item * WIDTH + column, total, is_partial & (length > 0) & (column < WIDTH)
        )
    if MEAN:
        total /= tl.maximum(length, 1)
    is_segment = ~is_partial & (item < count)
    tl.store(sums + (item - partial_count) * WIDTH + column, total, is_segment & (column < WIDTH))


@triton.jit(do_not_specialize=["partial_count", "count", "second_count", "member_rows"])
def segment_sum_kernel(
    values: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    partial_count: tl.tensor,
    count: tl.tensor,
    second_count: tl.tensor,
    member_rows: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    MEAN: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`first` is a plan's order and items, with the sums and partials to write. So is any `second`.

    Programs take the two in turn, and get through them at the same pace. Where the two ends of an
    edge have near numbers, the second read of its row then comes from the L2 cache.
    """
    band, column = place_columns(WIDTH, COLUMNS)
    order, items, sums, partials = first
    bands = tl.cdiv(count, ITEMS)
    if second is not None:
        bands = tl.maximum(bands, tl.cdiv(second_count, ITEMS))
        if band % 2 == 1:
            order, items, sums, partials = second
            count = second_count
        band //= 2
    if member_rows is not None:  # of a batch, whose members share the plan
        member, band = (band // bands).to(tl.int64), band % bands
        values += member * member_rows * STRIDE
        sums += member * (count - partial_count) * WIDTH
        partials += member * partial_count * WIDTH
    if second is not None:  # the plan with fewer bands leaves some turns out
        own, turn = tl.cdiv(count, ITEMS), band.to(tl.int64)
        band = turn * own // bands
        if (turn + 1) * own // bands == band:
            return
    item, start, stop = claim_items(items, band, count, ITEMS)
    totals = tl.zeros((ITEMS, LANES, COLUMNS), tl.float32)
    for step in range(0, tl.max(stop - start), LANES):
        position = start[:, None] + step + tl.arange(0, LANES)[None, :]
        live = position < stop[:, None]
        row = tl.load(order + position, live, other=0).to(tl.int64)
        source = values + row[:, :, None] * STRIDE + column[None, None, :]
        mask = live[:, :, None] & (column < WIDTH)[None, None, :]
        totals += tl.load(source, mask, other=0.0).to(tl.float32)
    length = stop - start
    store_totals(
        sums, partials, totals, band, item, length, partial_count, count, column, WIDTH, MEAN
    )


@triton.jit
def join_segment(
    partials: tl.tensor,
    items: tl.tensor,
    results: tl.tensor,
    chunk: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Finish the long segment that starts in `chunk`, if one does."""
    IS_SUM: tl.constexpr = KIND == "sum" or KIND == "mean"
    SIGN: tl.constexpr = -1.0 if KIND == "min" else 1.0  # a minimum is a maximum of negatives
    NEUTRAL: tl.constexpr = 0.0 if IS_SUM else -float("inf")
    item = items + 4 * (2 * chunk + 1)
    start = tl.load(item)
    if tl.load(item + 1) > start:
        segment = tl.load(item + 2).to(tl.int64)
        stop = tl.load(item + 3)
        end = tl.cdiv(stop, CHUNK)
        totals = tl.full((LANES, column.shape[0]), NEUTRAL, tl.float32)
        for first in range(chunk, end, LANES):
            source = first + tl.arange(0, LANES)[:, None]
            partial = 2 * source.to(tl.int64) + (source == chunk)
            mask = (source < end) & (column < WIDTH)[None, :]
            rows = tl.load(partials + partial * WIDTH + column[None, :], mask, NEUTRAL * SIGN)
            totals = totals + rows if IS_SUM else maximum(totals, rows * SIGN)
        total = tl.sum(totals, 0) if IS_SUM else reduce_max(totals, 0) * SIGN
        if KIND == "mean":
            total /= stop - start
        tl.store(results + segment * WIDTH + column, total, column < WIDTH)


@triton.jit(do_not_specialize=["chunks", "segments"])
def join_partials_kernel(
    partials: tl.tensor,
    items: tl.tensor,
    results: tl.tensor,
    chunks: tl.tensor,
    segments: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """On most meshes no segment is long, and one look at its chunks tells a program so."""
    band, column = place_columns(WIDTH, COLUMNS)
    bands = tl.cdiv(chunks, CHUNKS)
    member, first = (band // bands).to(tl.int64), band % bands * CHUNKS
    own = first + tl.arange(0, CHUNKS)
    item = items + 4 * (2 * own + 1)
    lengths = tl.load(item + 1, own < chunks, other=0) - tl.load(item, own < chunks, other=0)
    if tl.max(lengths) > 0:
        partials += member * chunks * (2 * WIDTH)
        results += member * segments * WIDTH
        for chunk in range(first, tl.minimum(first + CHUNKS, chunks)):
            join_segment(partials, items, results, chunk, column, WIDTH, KIND, LANES)


def choose_walk(columns: int) -> Walk:
    lanes = 4 if columns <= 256 else 2
    return Walk(min(max(1, 256 // columns), 32), lanes, warps=max(1, columns // 512))


def allocate_partials(values: Tensor) -> Tensor:
    """Room for the partials of long segments. Only the rows of real partials are ever touched."""
    *batch, rows, width = values.shape
    return scratch(values, *batch, partial_count(rows), width)


def join_partials(partials: Tensor, items: Tensor, results: Tensor, kind: str) -> None:
    """Finish the long segments of `results` [*batch, segments, width] by sum, mean, max or min."""
    (*batch, segments, width), chunks = results.shape, partials.shape[-2] // 2
    columns = min(power_of_two(width), 128)  # tall, since a segment may have thousands of partials
    launch(
        join_partials_kernel,
        math.prod(batch) * ceil_div(chunks, JOINED_CHUNKS) * ceil_div(width, columns),
        (partials, items, results),
        (chunks, segments),
        (width, kind, JOINED_CHUNKS, 64, columns),
        num_warps=4,
    )


class Sum(NamedTuple):
    order: Tensor
    items: Tensor
    out: Tensor  # [*batch, segments, width]


def segment_sum(values: Tensor, sums: Sequence[Sum], mean: bool) -> None:
    """Sum evenly spaced `values` [*batch, rows, width] by one plan, or by each of two."""
    *batch, rows, width = values.shape
    columns = min(power_of_two(width), MAX_COLUMNS)
    walk, absent = choose_walk(columns), [None] * (2 - len(sums))
    groups = [(*each, allocate_partials(values)) for each in sums]
    counts = [len(each.items) for each in sums]
    bands = len(sums) * math.prod(batch) * ceil_div(max(counts), walk.items)
    # A batch is contiguous, but a member's only row may then have any stride.
    stride = width if batch else values.stride(-2)
    launch(
        segment_sum_kernel,
        bands * ceil_div(width, columns),
        (values, *groups, *absent),
        (partial_count(rows), *counts, *absent, rows if batch else None),
        (width, stride, mean, walk.items, walk.lanes, columns),
        num_warps=walk.warps,
    )
    for _, items, out, partials in groups:
        join_partials(partials, items, out, "mean" if mean else "sum")
