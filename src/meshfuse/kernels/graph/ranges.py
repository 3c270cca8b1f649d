"""The segment sums of one range of a plan's sorted rows, with or without a norm before them.

A range starts at a multiple of CHUNK, and owns the work items that start in it (see `plan`). No
item has more than CHUNK rows, so the range is given that many rows beyond its end. Each item is
then summed whole and by one range, and no range adds to what another has written.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.segments import store_totals
from meshfuse.kernels.norm.forward import choose_walk
from meshfuse.kernels.norm.rows import load_input, load_vector, moments
from meshfuse.kernels.runtime.launch import ceil_div, launch, power_of_two
from meshfuse.kernels.runtime.limits import partial_count

# A range may meet far more segments than its share. This many programs fill a chip even then.
MIN_PROGRAMS = 4096


class Rows(NamedTuple):
    """What is summed: `norm(x + addend) * weight + bias + residual`, or without `eps` just x."""

    x: Tensor
    addend: Tensor | None = None
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float | None = None
    centre: bool = False


@triton.jit(do_not_specialize=["first", "low", "high", "partial_count", "count"])
def range_sum_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    items: tl.tensor,
    sums: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    partial_count: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    CENTRE: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x starts at the sorted position `first`. The range's partials are the items `low` to `high`.

    Only the GPU knows how many segments start in the range, so the programs take them in turns.
    """
    # A chunk's second partial names the segment of the chunk's last row.
    after = tl.load(items + 4 * low.to(tl.int64) - 2, low > 0, other=-1) + 1
    until = tl.load(items + 4 * high.to(tl.int64) - 2, high < partial_count, other=0) + 1
    until = tl.where(high < partial_count, until, count - partial_count)
    owned = high - low + until - after

    column = tl.arange(0, COLUMNS)
    across = column[None, None, :]
    inside = across < WIDTH
    scale = load_vector(weight, column, WIDTH, 1.0)[None, None, :]
    shift = load_vector(bias, column, WIDTH, 0.0)[None, None, :]
    for turn in range(tl.program_id(0) * ITEMS, owned, tl.num_programs(0) * ITEMS):
        place = turn + tl.arange(0, ITEMS)
        item = (low + place).to(tl.int64)
        item = tl.where(item < high, item, item - high + partial_count + after)
        item = tl.where(place < owned, item, count)
        start = tl.load(items + 4 * item, item < count, other=0)
        stop = tl.load(items + 4 * item + 1, item < count, other=0)
        totals = tl.zeros((ITEMS, LANES, COLUMNS), tl.float32)
        for step in range(0, tl.max(stop - start), LANES):
            position = start[:, None] + step + tl.arange(0, LANES)[None, :]
            live = (position < stop[:, None])[:, :, None]
            down, mask = (position - first).to(tl.int64)[:, :, None], live & inside
            values = load_input(x, addend, down, across, mask, None, None, WIDTH)
            if EPS is not None:
                values, _mean, variance = moments(values, inside, WIDTH, CENTRE)
                values = values * tl.rsqrt(variance + EPS)[:, :, None] * scale + shift
            if residual is not None:
                values += tl.load(residual + down * WIDTH + across, mask, other=0.0).to(tl.float32)
            totals += tl.where(live, values.to(tl.float32), 0.0)
        length = stop - start
        store_totals(
            sums, partials, totals, 0, item, length, partial_count, count, column, WIDTH, MEAN
        )


def range_sum(
    rows: Rows, first: int, last: int, items: Tensor, sums: Tensor, partials: Tensor, mean: bool
) -> None:
    """Sum the items that start at the sorted positions `first` up to `last`.

    The tensors of `rows` are contiguous. `join_partials` finishes long segments after all ranges.
    """
    (segments, width), all_partials = sums.shape, partials.shape[0]
    low, high = partial_count(first), partial_count(last)
    columns = power_of_two(width)
    walk = choose_walk(last - first, columns, rows.x.element_size(), summed=True)
    share = segments * (high - low) // max(all_partials, 1)
    likely = high - low + min(segments, max(share, MIN_PROGRAMS * walk.items))
    launch(
        range_sum_kernel,
        ceil_div(likely, walk.items),
        (rows.x, rows.addend, rows.residual, rows.weight, rows.bias, items, sums, partials),
        (first, low, high, all_partials, items.shape[0]),
        (rows.eps, rows.centre, mean, width, walk.items, walk.lanes, columns),
        num_warps=walk.warps,
    )
