"""`epilogue_matmul` for a width that is no multiple of 8, with 128-bit stores all the same.

Every eighth row starts equally far past an aligned address. A tile takes such rows, and shifts its
columns back by that distance. Only the parts that hold a row's ends are stored element by element.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.activations import activate
from meshfuse.kernels.matmul.tiles import Tile, accumulate, halve, layout, place_tile
from meshfuse.kernels.runtime.launch import ceil_div, is_hopper, launch, power_of_two

PHASES = tl.constexpr(8)
MIN_ROWS = 1024  # a tile for each phase
WIDE = 16384  # columns, from which wider tiles still fill the chip many times


@triton.jit
def store_part(
    matrix: tl.tensor,
    offset: tl.tensor,
    value: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    is_whole: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    value = value.to(matrix.dtype.element_ty)
    if is_whole:
        tl.store(matrix + offset, value, live)
    else:
        tl.store(matrix + offset, value, live & ((column >= 0) & (column < WIDTH))[None, :])


@triton.jit(do_not_specialize=["rows"])
def unaligned_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    rows: tl.tensor,
    spacing: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + PHASES - 1 + COLUMNS - 1) // COLUMNS
    PART: tl.constexpr = COLUMNS // 4
    band, across = place_tile(tl.program_id(0), tl.cdiv(rows, PHASES * ROWS) * PHASES, ACROSS)
    row = (band // PHASES * ROWS + tl.arange(0, ROWS)) * PHASES + band % PHASES
    shift = (band % PHASES * WIDTH % PHASES).to(tl.int32)
    left = across * COLUMNS - shift
    source = tl.minimum(tl.maximum(left + tl.arange(0, COLUMNS), 0), WIDTH - 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = accumulate(total, x, weight, row, rows, source, spacing, LAYOUTS, 0, WIDTH, False, STEP)
    if bias is not None:
        total += tl.load(bias + source).to(tl.float32)[None, :]

    start = (row * WIDTH // PHASES * PHASES)[:, None]  # less the shift
    live, parts = (row < rows)[:, None], halve(halve((total,)))
    for part in tl.static_range(4):
        value, first = parts[part], left + part * PART
        column, is_whole = first + tl.arange(0, PART), (first >= 0) & (first + PART <= WIDTH)
        offset = start + (across * COLUMNS + part * PART + tl.arange(0, PART))[None, :]
        if side is not None:
            store_part(side, offset, value, live, column, is_whole, WIDTH)
        if ACTIVATION is not None:
            value = activate(value, ACTIVATION, False)[0]
        store_part(out, offset, value, live, column, is_whole, WIDTH)


def takes(x: Tensor, weight: Tensor, out: Tensor) -> bool:
    rows, width = out.shape
    is_half = x.element_size() == out.element_size() == 2
    return is_half and width % 8 != 0 and width > 64 and rows >= MIN_ROWS and weight.stride(1) == 1


def unaligned_matmul(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    activation: str | None,
    side: Tensor | None,
) -> None:
    (rows, width), phases = out.shape, PHASES.value
    spacing, strides = layout(x, weight)
    tile = Tile(128, 128, min(max(power_of_two(x.shape[1]), 16), 64), warps=8, stages=3)
    if width >= WIDE and side is None and is_hopper():  # only Hopper has the shared memory
        tile = tile._replace(columns=256, stages=4)
    bands = ceil_div(rows, phases * tile.rows) * phases
    launch(
        unaligned_matmul_kernel,
        bands * ceil_div(width + phases - 1, tile.columns),
        (x, weight, bias, out, side),
        (rows, spacing),
        (width, (strides,), activation, tile.rows, tile.columns, tile.depth),
        **tile.options,
    )
