"""The norm's backward for few rows, where a launch costs more than a pass: one kernel, two roles.

Some programs take whole rows and write the input's gradient. The others take thin strips of columns
and write the parameters' gradients, with no partial sums. Both run at once and the cache holds all
of the input, so it still comes from memory once.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.norm.rows import (
    USUAL,
    input_gradient,
    load_tile,
    load_vector,
    offset,
    strides,
)
from meshfuse.kernels.runtime.launch import ceil_div, launch, power_of_two

MAX_ROWS = 768
MAX_WIDTH = 8192


@triton.jit
def load_block(
    sources: tl.tuple,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The normalised input, its gradient, and 1 / std."""
    x, grad, statistics = sources
    live, down = row < rows, row.to(tl.int64)[:, None]
    mean = tl.load(statistics + 2 * row, live, other=0.0)[:, None]
    rstd = tl.load(statistics + 2 * row + 1, live, other=0.0)[:, None]
    starts = x + offset(down, x_stride, WIDTH), grad + offset(down, grad_stride, WIDTH)
    unit, incoming = load_tile(starts, column, live[:, None], mean, rstd, WIDTH, USUAL)
    return unit, incoming, rstd


@triton.jit(do_not_specialize=["rows"])
def few_rows_kernel(
    grad_out: tl.tensor,
    grad_pre: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    copy: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    rows: tl.tensor,
    out_stride: tl.tensor,
    pre_stride: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    THIN: tl.constexpr,
) -> None:
    program, sources = tl.program_id(0), (x, grad_out, statistics)
    if program < STRIPS:
        strip = program * THIN + tl.arange(0, THIN)[None, :]
        weight_sums = tl.zeros((HEIGHT, THIN), tl.float32)
        bias_sums = tl.zeros((HEIGHT, THIN), tl.float32)
        for first in tl.range(0, rows, HEIGHT, loop_unroll_factor=2):
            block = load_block(
                sources, x_stride, out_stride, first + tl.arange(0, HEIGHT), strip, rows, WIDTH
            )
            weight_sums += block[0] * block[1]
            bias_sums += block[1]
        if grad_weight is not None:
            tl.store(grad_weight + strip, tl.sum(weight_sums, 0, keep_dims=True), strip < WIDTH)
        if grad_bias is not None:
            tl.store(grad_bias + strip, tl.sum(bias_sums, 0, keep_dims=True), strip < WIDTH)
    else:
        row = (program - STRIPS) * LANES + tl.arange(0, LANES)
        down, across = row.to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
        mask = (down < rows) & (across < WIDTH)
        unit, grad, rstd = load_block(sources, x_stride, out_stride, row, across, rows, WIDTH)
        grad *= load_vector(weight, across.broadcast_to(mask.shape), WIDTH, 1.0)
        plain = tl.sum(grad, 1, keep_dims=True) / WIDTH
        along = tl.sum(grad * unit, 1, keep_dims=True) / WIDTH
        grad = input_gradient(grad, unit, plain, along, rstd, WIDTH, CENTRE)
        if grad_pre is not None:
            more = tl.load(grad_pre + offset(down, pre_stride, WIDTH) + across, mask, other=0.0)
            grad += more.to(tl.float32)
        if grad_x is not None:
            tl.store(grad_x + down * WIDTH + across, grad, mask)
        if copy is not None:
            tl.store(copy + down * WIDTH + across, grad, mask)


def takes(rows: int, width: int) -> bool:
    return 0 < rows <= MAX_ROWS and width <= MAX_WIDTH


def backward(
    grad_out: Tensor,
    grad_pre: Tensor | None,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    outputs: tuple[Tensor | None, ...],
    centre: bool,
) -> None:
    """`outputs` are the gradient of x, a copy of it, and those of the weight and the bias."""
    rows, width = x.shape
    columns = power_of_two(width)
    warps, lanes = 8 if columns <= 4096 else 16, min(max(1, 2048 // columns), 128)
    thin = 16 if width <= 3072 else 32
    strips = 0 if outputs[2] is None and outputs[3] is None else ceil_div(width, thin)
    launch(
        few_rows_kernel,
        strips + ceil_div(rows, lanes),
        (grad_out, grad_pre, x, statistics, weight, *outputs),
        (rows, *strides(grad_out, grad_pre, x)),
        (width, centre, lanes, columns, strips, 256 * warps // thin, thin),
        num_warps=warps,
    )
