"""What the matmul kernels share: their tiles, and the loop along the depth."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, is_hopper, power_of_two


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int | None]:
        is_half_full = self.rows * self.columns == self.warps * 32 * MAX_REGISTERS // 2
        registers = MAX_REGISTERS if is_half_full and is_hopper() else None
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


# Small enough for two programs on a multiprocessor: one's epilogue hides behind the other's loop.
# Only Hopper's matmuls fit: every other architecture needs more registers, and would spill.
MAX_REGISTERS = 128
GROUP = tl.constexpr(16)  # bands of rows


@triton.jit
def place_tile(program: tl.tensor, bands: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The band and the place across it. Programs that run together share rows and weights."""
    if across <= 8:
        band, place = program // across, program % across
    else:
        first, within = program // (GROUP * across) * GROUP, program % (GROUP * across)
        height = tl.minimum(bands - first, GROUP)
        band, place = first + within % height, within // height
    return band.to(tl.int64), place


@triton.jit
def accumulate(
    total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    spacing: tl.tensor,
    LAYOUTS: tl.constexpr,
    WHICH: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """total + x[row] @ weight[column].T. See `layout` for the spacing and the layouts."""
    DEPTH: tl.constexpr = LAYOUTS[WHICH][0]
    # Rows past the end repeat the last, which costs nothing unless they are most of all rows.
    MASKED: tl.constexpr = STEP > 64
    live = (row < rows)[:, None]
    row = tl.minimum(row, rows - 1)
    IS_HUGE: tl.constexpr = WIDTH * LAYOUTS[WHICH][2] + DEPTH * LAYOUTS[WHICH][3] >= 1 << 31
    OFFSET: tl.constexpr = tl.int64 if IS_HUGE else tl.int32  # in the weight
    column = column.to(OFFSET)
    for first in range(0, DEPTH, STEP):
        k = (first + tl.arange(0, STEP)).to(OFFSET)
        left = x + row[:, None] * spacing * LAYOUTS[WHICH][1] + k[None, :]
        right = weight + column[None, :] * LAYOUTS[WHICH][2] + k[:, None] * LAYOUTS[WHICH][3]
        if RAGGED or MASKED or DEPTH % STEP != 0:
            inside = (k < DEPTH)[None, :]
            a = tl.load(left, inside & live if MASKED else inside, other=0.0)
            b = tl.load(right, (k < DEPTH)[:, None] & (column < WIDTH)[None, :], other=0.0)
        else:
            a, b = tl.load(left), tl.load(right)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def halve(parts: tl.tuple) -> tl.tuple:
    halves: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        pairs = tl.reshape(parts[i], (parts[i].shape[0], 2, parts[i].shape[1] // 2))
        left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
        halves += (left, right)
    return halves


@triton.jit
def load_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    source = matrix + row[:, None] * STRIDE + column[None, :]
    values = tl.load(source, (column < WIDTH)[None, :], other=0.0) if RAGGED else tl.load(source)
    return values.to(tl.float32)


def layout(x: Tensor, weight: Tensor) -> tuple[int, tuple[int, ...]]:
    """x's row stride is the spacing times a unit, and only the unit is compiled in: the stride of
    `h[:, -1]` varies. The layout is the depth, that unit, and the weight's strides."""
    depth = x.shape[1]
    unit = depth if x.stride(0) == depth else math.gcd(x.stride(0), 8)
    return x.stride(0) // unit, (depth, unit, *weight.stride())


def choose_tile(
    rows: int, width: int, depth: int, element_size: int, outputs: int, processors: int
) -> Tile:
    columns = min(max(power_of_two(width), 32), 128)
    if element_size == 4:
        return Tile(64, min(columns, 64), 16, warps=4, stages=3)
    step = min(max(power_of_two(depth), 16), 64)
    if depth <= 128:  # bound by memory: more, smaller programs
        return Tile(64, columns, step, warps=4, stages=2)
    if rows <= 16:
        return Tile(16, 32, 256, warps=2, stages=3)

    def fills_the_chip(height: int, across: int) -> bool:
        return ceil_div(rows, height) * ceil_div(width, across) >= 0.7 * processors

    if rows > 64 and fills_the_chip(128, columns):
        if outputs > 1:  # stores delay the loads, so the pipeline is cut finer
            return Tile(128, columns, 32, warps=8, stages=6)
        return Tile(128, columns, step, warps=8, stages=3)
    widest = columns if rows >= 64 else 32
    columns = next((c for c in (128, 64, 32) if c <= widest and fills_the_chip(64, c)), 16)
    return Tile(64, columns, 64 if columns >= 64 else 128, warps=4, stages=4)
