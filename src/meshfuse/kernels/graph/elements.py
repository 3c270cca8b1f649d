"""Running a program on blocks of elements. `rows.elements.printer` prints it from these parts.

A block's fluxes go to a buffer of the program's own, which stays in the cache, and `tl.dot` reads
them from there. Given the fluxes directly, Triton would compute them in the matmul's layout, which
takes over three times as long on an H100.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.printed import load_printed
from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.rows.elements.printer import matrix_starts, print_block
from meshfuse.rows.elements.schedule import Schedule, read_block, schedule
from meshfuse.rows.elements.tiles import Tile, choose_tile

# `debug` turns the assertions on. It would also check each sum of integers for overflow.
_ASSERTING: Any = {"debug": True, "sanitize_overflow": False}
_INVERSE_BLOCK = 512


@triton.jit
def lanes(
    block: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ELEMENTS: tl.constexpr,
    LANES: tl.constexpr,
) -> Any:
    """A lane past the end repeats the last one, so that no load needs a mask."""
    place = first + tl.arange(0, LANES)
    live = place < ELEMENTS * WIDTH
    place = tl.minimum(place, ELEMENTS * WIDTH - 1)
    local = place // WIDTH
    element = block * ELEMENTS + local
    return tl.minimum(element, COUNT - 1), local, place % WIDTH, live, live & (element < COUNT)


@triton.jit
def checked(
    index: tl.tensor, is_valid: tl.tensor, LENGTH: tl.constexpr, WRAPS: tl.constexpr
) -> Any:
    """An index out of range reads the first entry, and clears `is_valid` for `require`."""
    if WRAPS:
        index = tl.where(index < 0, index + LENGTH, index)
    is_inside = (index >= 0) & (index < LENGTH)
    return tl.where(is_inside, index, 0).to(tl.int32), is_valid & is_inside


@triton.jit
def require(is_valid: tl.tensor) -> None:
    """Once for a phase, since an assertion is a barrier, and no load would start before it."""
    tl.device_assert(is_valid, "meshfuse: index out of range")


@triton.jit
def clear_padding(
    operand: tl.tensor, COUNT: tl.constexpr, DEPTH: tl.constexpr, PITCH: tl.constexpr
) -> None:
    """No phase writes it. It meets zeros in the matrix, but a NaN would get through those."""
    column = DEPTH + tl.arange(0, 16)[None, :]
    for first in range(0, COUNT, 16):
        row = first + tl.arange(0, 16)[:, None]
        tl.store(operand + row * PITCH + column, 0.0, (row < COUNT) & (column < PITCH))


@triton.jit
def multiply(
    operand: tl.tensor,
    matrix: tl.tensor,
    first_row: tl.tensor,
    FIRST_TARGET: tl.constexpr,
    COUNT: tl.constexpr,
    OPERAND_PITCH: tl.constexpr,
    MATRIX_PITCH: tl.constexpr,
    TARGETS: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:
    """One tile of a product of COUNT rows. A row past the end repeats the last one."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    target = FIRST_TARGET + tl.arange(0, TARGETS)[None, :]
    total = tl.zeros((ROWS, TARGETS), tl.float64)
    for first in range(0, OPERAND_PITCH, 16):
        column = first + tl.arange(0, 16)
        rows = tl.load(operand + tl.minimum(row, COUNT - 1) * OPERAND_PITCH + column[None, :])
        entries = tl.load(matrix + column[:, None] * MATRIX_PITCH + target)
        total = tl.dot(rows, entries, total, out_dtype=tl.float64)
    return row, target, total


@functools.lru_cache(256)
def _kernels(text: str) -> tuple[ModuleType, Schedule, Tile]:
    plan = schedule(block := read_block(text))
    source = print_block(block, plan, tile := choose_tile(plan))
    parts = {part.__name__: part for part in (lanes, checked, require, clear_padding, multiply)}
    return load_printed(source, **parts), plan, tile


def run_blocks(text: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """The buffer and the matmuls are float64 in any case, which tensor cores take unrounded."""
    (kernels, plan, tile), like = _kernels(text), results[0]
    blocks = ceil_div(read_block(text).elements, tile.elements)
    programs = min(blocks, tile.resident * multiprocessors(like.device))
    starts = matrix_starts(plan.products)
    matrices = scratch(like, starts[-1], dtype=torch.float64)
    buffer = scratch(like, programs, plan.buffer * tile.elements, dtype=torch.float64)
    stacking = ceil_div(starts[-1], tile.lanes)
    launch(kernels.stack_matrices, stacking, (tuple(operands), matrices), (), (), **_ASSERTING)
    tensors = tuple(operands), tuple(results), matrices, buffer
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, **_ASSERTING}
    launch(kernels.element_blocks, programs, tensors, (), (), **options)


@triton.jit(do_not_specialize=["rows", "size"])
def inverse_kernel(
    index: tl.tensor,
    writers: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    CLEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if CLEAR:
        tl.store(writers + row, -1, row < size)
    else:
        slot = tl.load(index + row, row < rows, other=0)
        is_inside = (slot >= 0) & (slot < size)
        tl.device_assert(is_inside, "meshfuse: index out of range")
        # A maximum of integers is the same in any order.
        tl.atomic_max(writers + slot, row, is_inside & (row < rows), sem="relaxed")


def invert(index: Tensor, writers: Tensor) -> None:
    """For each slot, the last row of `index` that names it, or -1."""
    counts = len(index), len(writers)
    for clear, count in ((True, counts[1]), (False, counts[0])):
        programs, constants = ceil_div(count, _INVERSE_BLOCK), (clear, _INVERSE_BLOCK)
        launch(inverse_kernel, programs, (index, writers), counts, constants, **_ASSERTING)
