"""A batch of matmuls that reads and writes through any strides."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.matmul.tiles import Tile, place_tile
from meshfuse.kernels.runtime.launch import ceil_div, launch, power_of_two

# An axis is its length, then its strides in a, b and the result.
Axis = Sequence[int]


@triton.jit
def read_axis(counts: tl.tuple, UNITS: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """Each number is a count of units, so that the compiler knows its alignment and no more."""
    axis: tl.tuple = (counts[4 * AXIS] * UNITS[4 * AXIS],)
    for at in tl.static_range(4 * AXIS + 1, 4 * AXIS + 4):
        axis += (tl.cast(counts[at], tl.int64) * UNITS[at],)
    return axis


@triton.jit
def locate(
    position: tl.tensor,
    counts: tl.tuple,
    UNITS: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
) -> tl.tuple:
    """The offsets in a, b and the result of a position along these axes, the first fastest."""
    a, b, out = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for at in tl.static_range(FIRST, END):
        axis = read_axis(counts, UNITS, at)
        index, position = position % axis[0], position // axis[0]
        a, b, out = a + index * axis[1], b + index * axis[2], out + index * axis[3]
    return a, b, out


@triton.jit(do_not_specialize=["passes"])
def strided_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    counts: tl.tuple,
    passes: tl.tensor,
    scale: tl.tensor,
    UNITS: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The axes are the rows, the columns, the depth, SUMMED more that are summed, and the batch."""
    m, n, k = read_axis(counts, UNITS, 0), read_axis(counts, UNITS, 1), read_axis(counts, UNITS, 2)
    bands, across, steps = tl.cdiv(m[0], ROWS), tl.cdiv(n[0], COLUMNS), tl.cdiv(k[0], STEP)
    member, tile = tl.program_id(0) // (bands * across), tl.program_id(0) % (bands * across)
    in_a, in_b, in_out = locate(member, counts, UNITS, 3 + SUMMED, len(counts) // 4)
    band, place = place_tile(tile, bands, across)
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = place * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    a, b = a + in_a + row * m[1], b + in_b + column * n[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(passes * steps):
        depth = (turn % steps if SUMMED else turn) * STEP + tl.arange(0, STEP)
        on_a, on_b, _ = locate(turn // steps, counts, UNITS, 3, 3 + SUMMED)
        inside = depth < k[0]
        left = tl.load(a + on_a + depth[None, :] * k[1], (row < m[0]) & inside[None, :], other=0.0)
        right = tl.load(
            b + on_b + depth[:, None] * k[2], inside[:, None] & (column < n[0]), other=0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    if factor is not None:
        scale *= tl.load(factor)
    target = out + in_out + row * m[3] + column * n[3]
    tl.store(target, total * scale, (row < m[0]) & (column < n[0]))


def choose_tile(rows: int, columns: int, depth: int, element_size: int) -> Tile:
    most = (128, 128, 64) if element_size == 2 else (128, 64, 16)
    height, width, step = (
        min(max(power_of_two(size), 16), top)
        for size, top in zip((rows, columns, depth), most, strict=True)
    )
    return Tile(height, width, step, warps=4, stages=3 if depth > step else 1)


def strided_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    matrix: Sequence[Axis],
    summed: Sequence[Axis],
    batch: Sequence[Axis],
    scale: float,
    factor: Tensor | None,
) -> None:
    """`matrix` has the rows, the columns and the depth; `scale` and `factor` multiply."""
    numbers = [number for axis in (*matrix, *summed, *batch) for number in axis]
    units = tuple(1 if number % 2 else 2 if number % 8 else 8 for number in numbers)
    counts = tuple(number // unit for number, unit in zip(numbers, units, strict=True))
    rows, columns, depth = (axis[0] for axis in matrix)
    tile = choose_tile(rows, columns, depth, a.element_size())
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    launch(
        strided_matmul_kernel,
        tiles * math.prod(axis[0] for axis in batch),
        (a, b, factor, out),
        (counts, math.prod(axis[0] for axis in summed), scale),
        (units, len(summed), tile.rows, tile.columns, tile.depth),
        **tile.options,
    )
