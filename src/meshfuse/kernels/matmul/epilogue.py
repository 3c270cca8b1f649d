"""A sum of matmuls with an epilogue: bias, gathered or dense addends, and an activation.

Forward:   pre = sum(x W^T) + bias + sum(addend[index]),  out = act(pre)
Backward:  out = (grad W) * act'(saved),                  side = act(saved)
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.activations import activate, through_activation
from meshfuse.kernels.matmul import tma, unaligned
from meshfuse.kernels.matmul.tiles import (
    accumulate,
    choose_tile,
    halve,
    layout,
    load_rows,
    place_tile,
)
from meshfuse.kernels.runtime.launch import ceil_div, has_gluon, launch, multiprocessors
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials


@triton.jit(do_not_specialize=["rows"])
def epilogue_matmul_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    bias: tl.tensor,
    addends: tl.tuple,
    indices: tl.tuple,
    saved: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    tile_sums: tl.tensor,
    rows: tl.tensor,
    spacings: tl.tuple,
    WIDTH: tl.constexpr,
    LAYOUTS: tl.constexpr,
    ADDEND_STRIDES: tl.constexpr,
    GATHERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    RAGGED: tl.constexpr = WIDTH % COLUMNS != 0
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float32
    band, across = place_tile(tl.program_id(0), tl.cdiv(rows, ROWS), ACROSS)
    left = across * COLUMNS
    target = band * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(target, rows - 1)  # rows past the end repeat the last and are not stored

    sources: tl.tuple = ()
    for i in tl.static_range(len(ADDEND_STRIDES)):
        if i < GATHERS:
            sources += (tl.load(indices[i] + row).to(tl.int64),)
        else:
            sources += (row,)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    column = left + tl.arange(0, COLUMNS)
    for i in tl.static_range(len(LAYOUTS)):
        total = accumulate(
            total,
            inputs[i],
            weights[i],
            target,
            rows,
            column,
            spacings[i],
            LAYOUTS,
            i,
            WIDTH,
            RAGGED,
            STEP,
        )

    # The epilogue takes half of the tile at a time, which keeps it within MAX_REGISTERS.
    halves = halve((total,))
    for half in tl.static_range(2):
        value = halves[half]
        part = left + half * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        offset = target[:, None] * WIDTH + part[None, :]
        mask = (target < rows)[:, None]
        if RAGGED:
            mask &= (part < WIDTH)[None, :]
        if bias is not None:
            value += tl.load(bias + part, part < WIDTH, other=0.0).to(tl.float32)[None, :]
        for i in tl.static_range(len(ADDEND_STRIDES)):
            value += load_rows(addends[i], sources[i], part, ADDEND_STRIDES[i], WIDTH, RAGGED)
        if saved is not None:
            pre = load_rows(saved, row, part, WIDTH, WIDTH, RAGGED)
            value, extra = through_activation(value, pre, ACTIVATION, PRECISE)
        else:
            extra = value
            if ACTIVATION is not None:
                value, _ = activate(value, ACTIVATION, PRECISE)
        if side is not None:
            tl.store(side + offset, extra.to(side.dtype.element_ty), mask)
        tl.store(out + offset, value.to(out.dtype.element_ty), mask)
        if tile_sums is not None:
            column_sum = tl.sum(tl.where(mask, value, 0.0), 0)
            tl.store(tile_sums + band * WIDTH + part, column_sum, part < WIDTH)


def epilogue_matmul(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    out: Tensor,
    *,
    bias: Tensor | None = None,
    addends: Sequence[Tensor] = (),
    indices: Sequence[Tensor] = (),
    activation: str | None = None,
    saved: Tensor | None = None,
    side: Tensor | None = None,
    column_sums: Tensor | None = None,
) -> None:
    """Fill `out`, `side` and `column_sums`. The first addends are gathered, one for each index."""
    if has_gluon():
        from meshfuse.kernels.matmul import panel

        if panel.takes(inputs, addends, out):
            epilogue = (bias, addends, indices, activation, saved, side, column_sums)
            panel.panel_matmul(inputs, weights, out, *epilogue)
            return
    if not addends and tma.takes(inputs, weights, out, saved, side):
        tma.tma_matmul(inputs, weights, out, bias, activation, saved, side, column_sums)
        return
    x, weight = inputs[0], weights[0]
    is_lone = len(inputs) == 1 and not addends
    if is_lone and saved is None and unaligned.takes(x, weight, out):
        unaligned.unaligned_matmul(x, weight, out, bias, activation, side)
        return
    rows, width = out.shape
    spacings, layouts = zip(*map(layout, inputs, weights), strict=True)
    depth = max(x.shape[1] for x in inputs)
    outputs = 1 if side is None else 2
    tile = choose_tile(rows, width, depth, x.element_size(), outputs, multiprocessors(x.device))
    bands = ceil_div(rows, tile.rows)
    tile_sums = None if column_sums is None else scratch(out, bands, 1, width)
    operands = (tuple(inputs), tuple(weights), bias, tuple(addends) or None, tuple(indices) or None)
    strides = tuple(addend.stride(0) for addend in addends)
    launch(
        epilogue_matmul_kernel,
        bands * ceil_div(width, tile.columns),
        (*operands, saved, out, side, tile_sums),
        (rows, spacings),
        (width, layouts, strides, len(indices), activation, tile.rows, tile.columns, tile.depth),
        **tile.options,
    )
    if tile_sums is not None and column_sums is not None:
        sum_partials(tile_sums, [column_sums])
