"""What kernels on rows share: reading a row, its moments, and rows too wide for one program.

A wide row is cut into parts. One kernel leaves two floats for each part and a second joins them
into two for the row, which the norm's own kernel reads in place of reducing the row.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch
from meshfuse.kernels.runtime.replay import scratch

PART = tl.constexpr(4096)
JOINED = tl.constexpr(128)  # parts at a time
USUAL = tl.constexpr("")  # of eviction policies


@triton.jit
def place_columns(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's band of rows, and its columns. Consecutive programs go across a band."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    COLUMN: tl.constexpr = tl.int64 if ACROSS * COLUMNS >= 1 << 31 else tl.int32
    band, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    return band, part.to(COLUMN) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def load_vector(
    vector: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ABSENT: tl.constexpr,
    EVICTION: tl.constexpr = USUAL,
) -> tl.tensor:
    if vector is None:
        values = tl.full(column.shape, ABSENT, tl.float32)
    else:
        values = tl.load(vector + column, column < WIDTH, other=0.0, eviction_policy=EVICTION)
    return values.to(tl.float32)


@triton.jit
def offset(row: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return row * WIDTH if stride is None else row * stride


@triton.jit
def load_input(
    x: tl.tensor,
    addend: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """x + addend, rounded as eager's sum is: that is what backward will read."""
    values = tl.load(x + offset(row, x_stride, WIDTH) + column, mask, other=0.0)
    if addend is not None:
        more = tl.load(addend + offset(row, addend_stride, WIDTH) + column, mask, other=0.0)
        total = values.to(tl.float32) + more.to(tl.float32)
        values = total.to(values.dtype) if more.dtype == values.dtype else total
    return values


@triton.jit
def load_tile(
    starts: tl.tuple,
    across: tl.tensor,
    live: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised input and its gradient. `starts` has the rows of x, then of each gradient."""
    mask = live & (across < WIDTH)
    values = tl.load(starts[0] + across, mask, other=0.0, eviction_policy=EVICTION)
    grad = tl.load(starts[1] + across, mask, other=0.0, eviction_policy=EVICTION).to(tl.float32)
    for more in tl.static_range(2, len(starts)):
        grad += tl.load(starts[more] + across, mask, other=0.0).to(tl.float32)
    return tl.where(across < WIDTH, (values.to(tl.float32) - mean) * rstd, 0.0), grad


@triton.jit
def input_gradient(
    scaled: tl.tensor,
    unit: tl.tensor,
    plain: tl.tensor,
    along: tl.tensor,
    rstd: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
) -> tl.tensor:
    """From the gradient times the weight, and its means alone (`plain`) and times `unit`."""
    if CENTRE:  # a fused multiply-add would leave the rounding of a single element's mean
        scaled = scaled * 0.0 if WIDTH == 1 else scaled - plain
    return (scaled - unit * along) * rstd


@triton.jit
def moments(
    stored: tl.tensor, inside: tl.tensor, count: tl.tensor, CENTRE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Along the last axis: the deviations from the mean, the mean, and the deviations' mean square.

    A constant row has deviations of exactly zero.
    """
    AXIS: tl.constexpr = len(stored.shape) - 1
    values = stored.to(tl.float32)
    mean = tl.zeros(stored.shape[:-1], tl.float32)
    if CENTRE:
        total = tl.sum(values, AXIS)
        mean = total / count
        # A GPU's division is off by an ulp or two.
        mean += tl.fma(mean, -1.0 * count, total) / count
        values = tl.where(inside, values - tl.expand_dims(mean, AXIS), 0.0)
    # With one element a thread, a plain square is fused into the sum: each thread would round that
    # in its own way, and they would race to write the statistics.
    squares = tl.fma(values, values, 0.0) if stored.shape[AXIS] <= 32 else values * values
    variance = tl.sum(squares, AXIS) / count
    # Up to 2^13 equal halves add up exactly. Other sums round, and the deviations tell by how much.
    if CENTRE and (stored.dtype == tl.float32 or stored.shape[AXIS] > 8192):
        slip = tl.sum(values, AXIS) / count
        values -= tl.expand_dims(slip, AXIS)
        mean += slip
        variance = tl.maximum(variance - slip * slip, 0.0, tl.PropagateNan.ALL)
    return values, mean, variance


@triton.jit
def part_moments_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    parts: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (WIDTH + PART - 1) // PART
    program = tl.program_id(0).to(tl.int64)
    first = program % PARTS * PART
    column = (first + tl.arange(0, PART))[None, :]
    stored = load_input(
        x, addend, program // PARTS, column, column < WIDTH, x_stride, addend_stride, WIDTH
    )
    count = tl.minimum(WIDTH - first, PART).to(tl.float32)
    _, mean, variance = moments(stored, column < WIDTH, count, CENTRE)
    tl.store(parts + 2 * program, tl.sum(mean))
    tl.store(parts + 2 * program + 1, tl.sum(variance))


@triton.jit
def weighted_mean(
    parts: tl.tensor, origin: tl.tensor, WIDTH: tl.constexpr, SPREAD: tl.constexpr
) -> tl.tensor:
    """Over one row's parts: of their means less `origin`, or with SPREAD of the squares of that."""
    PARTS: tl.constexpr = (WIDTH + PART - 1) // PART
    total = tl.zeros((JOINED,), tl.float32)
    for first in range(0, PARTS, JOINED):
        part = first + tl.arange(0, JOINED)
        term = tl.load(parts + 2 * part, part < PARTS, other=origin) - origin
        if SPREAD:
            term = term * term + tl.load(parts + 2 * part + 1, part < PARTS, other=0.0)
        total += term * tl.minimum(WIDTH - part * PART, PART)
    return tl.sum(total) / WIDTH


@triton.jit
def join_kernel(
    parts: tl.tensor, joined: tl.tensor, WIDTH: tl.constexpr, MOMENTS: tl.constexpr
) -> None:
    """A row's mean and variance from its parts', or without MOMENTS the means of two terms."""
    row = tl.program_id(0).to(tl.int64)
    parts += row * (2 * ((WIDTH + PART - 1) // PART))
    if MOMENTS:
        origin = tl.load(parts)  # offsets from it keep a large mean exact
        first = origin + weighted_mean(parts, origin, WIDTH, False)
        second = weighted_mean(parts, first, WIDTH, True)
    else:
        first = weighted_mean(parts, 0.0, WIDTH, False)
        second = weighted_mean(parts + 1, 0.0, WIDTH, False)
    tl.store(joined + 2 * row, first)
    tl.store(joined + 2 * row + 1, second)


@triton.jit
def part_projections_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (WIDTH + PART - 1) // PART
    program = tl.program_id(0).to(tl.int64)
    row, column = program // PARTS, program % PARTS * PART + tl.arange(0, PART)
    values = tl.load(x + offset(row, x_stride, WIDTH) + column, column < WIDTH, other=0.0).to(
        tl.float32
    )
    scaled = tl.load(grad + offset(row, grad_stride, WIDTH) + column, column < WIDTH, other=0.0).to(
        tl.float32
    )
    scaled *= load_vector(weight, column, WIDTH, 1.0)
    unit = (values - tl.load(statistics + 2 * row)) * tl.load(statistics + 2 * row + 1)
    count = tl.minimum(WIDTH - program % PARTS * PART, PART).to(tl.float32)
    tl.store(parts + 2 * program, tl.sum(scaled) / count)
    tl.store(parts + 2 * program + 1, tl.sum(tl.where(column < WIDTH, scaled * unit, 0.0)) / count)


def strides(*matrices: Tensor | None) -> tuple[int | None, ...]:
    """None for dense rows. Other strides are not compiled in: that of `h[:, -1]` varies."""
    return tuple(None if m is None or m.stride(0) == m.shape[1] else m.stride(0) for m in matrices)


def _reduce(kernel: Any, x: Tensor, tensors: tuple[Any, ...], *constants: Any) -> Tensor:
    rows, width = x.shape
    count = ceil_div(width, PART.value)
    parts, joined = scratch(x, rows, count, 2), scratch(x, rows, 2)
    launch(
        kernel,
        rows * count,
        (*tensors, parts),
        strides(*tensors[:2]),
        (width, *constants),
        num_warps=8,
    )
    is_moments = kernel is part_moments_kernel
    launch(join_kernel, rows, (parts, joined), (), (width, is_moments), num_warps=1)
    return joined


def wide_moments(x: Tensor, addend: Tensor | None, centre: bool) -> Tensor:
    """[rows, 2]: the mean and the variance."""
    return _reduce(part_moments_kernel, x, (x, addend), centre)


def wide_projections(grad: Tensor, x: Tensor, statistics: Tensor, weight: Tensor | None) -> Tensor:
    """[rows, 2]: the means of the scaled gradient, plain and times the normalised row."""
    return _reduce(part_projections_kernel, x, (grad, x, statistics, weight))
