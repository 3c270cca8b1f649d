"""Products of each head of a node's row with that head's rows of a thin weight.

Wide rows are [nodes, heads, size], thin ones [nodes, heads, depth], and W is [heads, size, depth].

    projected = wide W        expanded = addend + thin W^T        weight's gradient = wide^T thin

A launch computes any of the three, so that backward reads each tensor once. Thin rows are float32,
and are multiplied to nearly that accuracy, because they are terms of sums in which they may cancel.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors, power_of_two
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials

_WARPS_A_MULTIPROCESSOR = 32


@triton.jit
def precise_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Beside a bfloat16 operand, a float32 one is multiplied as two bfloat16 halves."""
    if a.dtype == tl.bfloat16 and b.dtype == tl.bfloat16:
        total = tl.dot(a, b, total)
    elif a.dtype == tl.bfloat16 and b.dtype == tl.float32:
        high = b.to(tl.bfloat16)
        total = tl.dot(a, high, tl.dot(a, (b - high).to(tl.bfloat16), total))
    elif a.dtype == tl.float32 and b.dtype == tl.bfloat16:
        high = a.to(tl.bfloat16)
        total = tl.dot(high, b, tl.dot((a - high).to(tl.bfloat16), b, total))
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    return total


@triton.jit(do_not_specialize=["rows", "bands"])
def heads_kernel(
    weight: tl.tensor,
    wide: tl.tensor,
    thin: tl.tensor,
    addend: tl.tensor,
    projected: tl.tensor,
    expanded: tl.tensor,
    weight_sums: tl.tensor,
    rows: tl.tensor,
    bands: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    band, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    column, k = tl.arange(0, COLUMNS), tl.arange(0, STEP)
    in_weight = (head * SIZE + column[:, None]) * DEPTH + k[None, :]
    is_weight = (column < SIZE)[:, None] & (k < DEPTH)[None, :]
    w = tl.load(weight + in_weight, is_weight, other=0.0)
    total = tl.zeros((COLUMNS, STEP), tl.float32)
    for first in range(band.to(tl.int64) * ROWS, rows, bands.to(tl.int64) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        across, is_wide = head * SIZE + column[None, :], (row < rows) & (column < SIZE)[None, :]
        in_thin = (row * HEADS + head) * DEPTH + k[None, :]
        is_thin = (row < rows) & (k < DEPTH)[None, :]
        if wide is not None:
            x = tl.load(wide + row * STRIDES[0] + across, is_wide, other=0.0)
        if thin is not None:
            y = tl.load(thin + in_thin, is_thin, other=0.0)
        if addend is not None:
            base = tl.load(addend + row * STRIDES[1] + across, is_wide, other=0.0)
        if projected is not None:
            narrow = precise_dot(x, w, tl.zeros((ROWS, STEP), tl.float32))
            tl.store(projected + in_thin, narrow, is_thin)
        if expanded is not None:
            broad = precise_dot(y, tl.trans(w), base.to(tl.float32))
            tl.store(expanded + row * (HEADS * SIZE) + across, broad, is_wide)
        if weight_sums is not None:
            total = precise_dot(tl.trans(x), y, total)
    if weight_sums is not None:
        tl.store(weight_sums + band * (HEADS * SIZE * DEPTH) + in_weight, total, is_weight)


def _choose_rows(columns: int, sums: bool) -> tuple[int, int, int]:
    """Rows at a time, warps and stages. Hopper's wide instructions need 64 columns to sum over."""
    if sums and columns < 64:
        return 16, 1, 3
    return max(4096 // columns, 16), 4, 1 if sums else 3


def multiply_heads(
    weight: Tensor,
    wide: Tensor | None,
    thin: Tensor | None,
    addend: Tensor | None,
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """Fill the outputs that are given: `projected`, `expanded` and the weight's gradient."""
    (heads, size, depth), (projected, expanded, gradient) = weight.shape, outputs
    rows = next(len(matrix) for matrix in (wide, thin) if matrix is not None)
    columns = max(power_of_two(size), 16)
    height, warps, stages = _choose_rows(columns, gradient is not None)
    # Programs that loop drift apart, and then read the heads of one row from memory one by one.
    # That takes up to twice as long, so only those loop that have to sum.
    bands = max(ceil_div(rows, height), 1)
    if gradient is not None:
        resident = _WARPS_A_MULTIPROCESSOR * multiprocessors(weight.device) // warps
        bands = min(bands, ceil_div(resident, heads))
    sums = None if gradient is None else scratch(weight, bands, 1, weight.numel())
    strides = tuple(0 if matrix is None else matrix.stride(0) for matrix in (wide, addend))
    launch(
        heads_kernel,
        bands * heads,
        (weight, wide, thin, addend, projected, expanded, sums),
        (rows, bands),
        (strides, heads, size, depth, height, columns, max(power_of_two(depth), 16)),
        num_warps=warps,
        num_stages=stages,
    )
    if sums is not None and gradient is not None:
        sum_partials(sums, [gradient])
