"""Several linears of one input in one launch. Weights stay where they are, and results apart."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.matmul.tiles import accumulate, choose_tile, layout, place_tile
from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors


@triton.jit
def pick(pointers: tl.tuple, which: tl.tensor) -> tl.tensor:
    chosen = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        if which == i:
            chosen = pointers[i]
    return chosen


@triton.jit(do_not_specialize=["rows"])
def shared_input_linears_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    rows: tl.tensor,
    spacing: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    EACH: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    RAGGED: tl.constexpr = WIDTH % COLUMNS != 0
    band, across = place_tile(tl.program_id(0), tl.cdiv(rows, ROWS), EACH * len(outs))
    which, column = across // EACH, across % EACH * COLUMNS + tl.arange(0, COLUMNS)
    target = band * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    weight = pick(weights, which)
    total = accumulate(
        total, x, weight, target, rows, column, spacing, LAYOUTS, 0, WIDTH, RAGGED, STEP
    )
    if biases is not None:
        bias = tl.load(pick(biases, which) + column, column < WIDTH, other=0.0)
        total += bias.to(tl.float32)[None, :]
    mask = (target < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(pick(outs, which) + target[:, None] * WIDTH + column[None, :], total, mask)


def shared_input_linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    """The weights are alike in shape and strides. There is a bias for each, or for none."""
    rows, width = outs[0].shape
    spacing, strides = layout(x, weights[0])
    tile = choose_tile(
        rows, width * len(outs), x.shape[1], x.element_size(), 1, multiprocessors(x.device)
    )
    launch(
        shared_input_linears_kernel,
        ceil_div(rows, tile.rows) * ceil_div(width, tile.columns) * len(outs),
        (x, tuple(weights), tuple(biases) or None, tuple(outs)),
        (rows, spacing),
        (width, (strides,), tile.rows, tile.columns, tile.depth),
        **tile.options,
    )
