"""Index plans: check an index, and cut its sorted rows into balanced work items.

The sorted rows form chunks of CHUNK. A *short* segment (at most CHUNK rows) is one work item. A
*long* one is summed in partials: a chunk meets at most two long segments, the one that reaches into
it and the one that starts in it, so chunk j owns items 2j and 2j + 1. The segments' own items
follow the partials. No item covers more than CHUNK rows, whatever the degrees.

An item is four int32: its range of sorted positions, its segment, and where that segment stops.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch
from meshfuse.kernels.runtime.limits import CHUNK_ROWS, partial_count

CHUNK = tl.constexpr(CHUNK_ROWS)
BLOCK = 128
WIDE_BLOCK = 1024  # for work that does not wait for one load after another


@triton.jit(do_not_specialize=["rows", "stride", "size", "lowest", "count", "inner"])
def flat_index_kernel(
    index: tl.tensor,
    flat: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    lowest: tl.tensor,
    count: tl.tensor,
    inner: tl.tensor,
    IS_FLAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = row < rows
    entry = row if IS_FLAT else row // inner % count  # dividing takes longer than the loads
    value = tl.load(index + entry * stride, live, other=0).to(tl.int64)
    tl.device_assert((value >= lowest) & (value < size), "meshfuse: index out of range", live)
    value = tl.where(value < 0, value + size, value)
    if not IS_FLAT:
        value = (row // inner // count * size + value) * inner + row % inner
    tl.store(flat + row, value, live)


@triton.jit
def find_segment(pairs: tl.tensor, rows: tl.tensor, key: tl.tensor, bits: tl.tensor) -> tl.tuple:
    """Where `key` starts and stops in the sorted `pairs` (see `sort`); `rows` < 2^bits."""
    bound = (key.to(tl.int64)[:, None] + tl.arange(0, 2)[None, :]) << 32
    position = tl.zeros(bound.shape, tl.int32)
    for bit in range(bits):
        step = 1 << (bits - 1 - bit)
        fits = step <= rows - position
        below = tl.load(pairs + position + step - 1, fits, other=0) < bound
        position += tl.where(fits & below, step, 0)
    return tl.split(position)


@triton.jit
def write_items(
    pairs: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    bits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_partial = item < partials
    reaches_in = item % 2 == 0
    low = tl.where(is_partial, item // 2, 0) * CHUNK
    high = tl.minimum(low + CHUNK, rows)
    probed = tl.load(pairs + tl.where(reaches_in, low, high - 1), is_partial, other=0) >> 32
    segment = tl.where(is_partial, probed.to(tl.int32), item - partials)
    segment_start, segment_stop = find_segment(pairs, rows, segment, bits)
    is_long = segment_stop - segment_start > CHUNK
    has_rows = tl.where(is_partial, is_long & ((segment_start < low) == reaches_in), ~is_long)
    start = tl.where(is_partial, tl.maximum(segment_start, low), segment_start)
    stop = tl.where(is_partial, tl.minimum(segment_stop, high), segment_stop)
    items += 4 * item.to(tl.int64)
    tl.store(items, start, item < count)
    tl.store(items + 1, tl.where(has_rows, stop, start), item < count)
    tl.store(items + 2, segment, item < count)
    tl.store(items + 3, segment_stop, item < count)


@triton.jit(do_not_specialize=["rows", "partials", "count", "bits"])
def work_items_kernel(
    pairs: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    bits: tl.tensor,
    BLOCK: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    """The first programs find BLOCK items each, and the others copy rows from `pairs`."""
    finding = tl.cdiv(count, BLOCK)
    if tl.program_id(0) < finding:
        write_items(pairs, items, rows, partials, count, bits, BLOCK)
    else:
        position = (tl.program_id(0) - finding) * COPIED + tl.arange(0, COPIED)
        pair = tl.load(pairs + position, position < rows)
        tl.store(order + position, pair.to(tl.int32), position < rows)


def flat_index(index: Tensor, flat: Tensor, size: int, inner: int, wrap: bool) -> None:
    """Fill `flat`; an index out of range trips a device-side assertion."""
    rows = flat.shape[0]
    counts = (rows, index.stride(0), size, -size if wrap else 0, index.shape[0], inner)
    programs, is_flat = ceil_div(rows, WIDE_BLOCK), rows == index.shape[0]
    launch(flat_index_kernel, programs, (index, flat), counts, (is_flat, WIDE_BLOCK), debug=True)


def work_items(pairs: Tensor, order: Tensor, items: Tensor) -> None:
    """Fill `order` and `items` [partials + segments, 4] from the sorted `pairs`."""
    rows, count = pairs.shape[0], items.shape[0]
    counts = (rows, partial_count(rows), count, rows.bit_length())
    programs = ceil_div(count, BLOCK) + ceil_div(rows, WIDE_BLOCK)
    launch(work_items_kernel, programs, (pairs, order, items), counts, (BLOCK, WIDE_BLOCK))
