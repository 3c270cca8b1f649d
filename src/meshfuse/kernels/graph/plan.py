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
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = row < rows
    value = tl.load(index + row // inner % count * stride, live, other=0).to(tl.int64)
    tl.device_assert((value >= lowest) & (value < size), "meshfuse: index out of range", live)
    value = tl.where(value < 0, value + size, value)
    tl.store(flat + row, (row // inner // count * size + value) * inner + row % inner, live)


@triton.jit
def first_at_least(keys: tl.tensor, rows: tl.tensor, key: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The first position in sorted `keys` that holds `key` or more; `rows` < 2^bits."""
    position = tl.zeros(key.shape, tl.int32)
    for bit in range(bits):
        step = 1 << (bits - 1 - bit)
        fits = step <= rows - position
        below = tl.load(keys + position + step - 1, fits, other=0) < key
        position += tl.where(fits & below, step, 0)
    return position


@triton.jit(do_not_specialize=["rows", "partials", "count", "bits"])
def work_items_kernel(
    keys: tl.tensor,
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
    probed = tl.load(keys + tl.where(reaches_in, low, high - 1), is_partial, other=0)
    segment = tl.where(is_partial, probed, item - partials)
    segment_start = first_at_least(keys, rows, segment, bits)
    segment_stop = first_at_least(keys, rows, segment + 1, bits)
    is_long = segment_stop - segment_start > CHUNK
    has_rows = tl.where(is_partial, is_long & ((segment_start < low) == reaches_in), ~is_long)
    start = tl.where(is_partial, tl.maximum(segment_start, low), segment_start)
    stop = tl.where(is_partial, tl.minimum(segment_stop, high), segment_stop)
    items += 4 * item.to(tl.int64)
    tl.store(items, start, item < count)
    tl.store(items + 1, tl.where(has_rows, stop, start), item < count)
    tl.store(items + 2, segment, item < count)
    tl.store(items + 3, segment_stop, item < count)


def flat_index(index: Tensor, flat: Tensor, size: int, inner: int, wrap: bool) -> None:
    """Fill `flat`; an index out of range trips a device-side assertion."""
    rows = flat.shape[0]
    counts = (rows, index.stride(0), size, -size if wrap else 0, index.shape[0], inner)
    programs = ceil_div(rows, BLOCK)
    launch(flat_index_kernel, programs, (index, flat), counts, (BLOCK,), num_warps=4, debug=True)


def work_items(sorted_index: Tensor, items: Tensor) -> None:
    """Fill `items` [partials + segments, 4]."""
    rows, count = sorted_index.shape[0], items.shape[0]
    counts = (rows, partial_count(rows), count, rows.bit_length())
    programs = ceil_div(count, BLOCK)
    launch(work_items_kernel, programs, (sorted_index, items), counts, (BLOCK,), num_warps=4)
