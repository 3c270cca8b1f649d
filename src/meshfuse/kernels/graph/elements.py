"""Running a program on blocks of elements. `rows.elements.printer` prints it from these parts.

A block's fluxes go to shared memory, and the tensor cores read them from there. `tl.dot` cannot do
that. Given the fluxes directly, it has them computed in the matmul's layout, which takes over three
times as long on an H100. So the kernel is written for single warps, with `kernels.graph.warps`.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph import warps
from meshfuse.kernels.graph.printed import load_printed
from meshfuse.kernels.runtime.launch import Shared, ceil_div, launch
from meshfuse.kernels.runtime.limits import interpreting
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.rows.elements.printer import STACKING_LANES, matrix_starts, print_block
from meshfuse.rows.elements.schedule import Schedule, read_block, schedule
from meshfuse.rows.elements.tiles import Tile, choose_tile

# `debug` turns the assertions on. It would also check each sum of integers for overflow.
_ASSERTING: Any = {"debug": True, "sanitize_overflow": False}


@triton.jit
def columns(
    place: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, ELEMENTS: tl.constexpr
) -> Any:
    """A lane past the end repeats the last one, so that no load needs a mask."""
    live = place < ELEMENTS * WIDTH
    place = tl.minimum(place, ELEMENTS * WIDTH - 1).to(tl.uint32)  # which divides faster
    local, column = (place // WIDTH).to(tl.int32), (place % WIDTH).to(tl.int32)
    element = tl.program_id(0) * ELEMENTS + local
    return tl.minimum(element, COUNT - 1), local, column, live, live & (element < COUNT)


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
    """Once, at a kernel's end, since an assertion is a barrier."""
    tl.device_assert(is_valid, "meshfuse: index out of range")


@functools.lru_cache(256)
def _kernels(text: str) -> tuple[ModuleType, Schedule, Tile]:
    plan = schedule(block := read_block(text))
    tile = choose_tile(plan, block.elements)
    tile = tile._replace(warps=1) if interpreting() else tile
    parts = {part.__name__: part for part in (columns, checked, require)}
    return load_printed(print_block(block, plan, tile), **parts, **warps.PARTS), plan, tile


def run_blocks(text: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """The buffer and the matmuls are float64 in any case, which tensor cores take unrounded."""
    (kernels, plan, tile), matrices = _kernels(text), None
    if size := matrix_starts(plan.products, tile)[-1]:
        matrices = scratch(results[0], size, dtype=torch.float64)
        programs = ceil_div(size, STACKING_LANES)
        launch(kernels.stack_matrices, programs, (tuple(operands), matrices), (), (), **_ASSERTING)
    programs = ceil_div(read_block(text).elements, tile.elements)
    tensors = tuple(operands), tuple(results), matrices
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, "num_stages": 1, **_ASSERTING}
    launch(
        kernels.element_blocks,
        programs,
        tensors,
        (),
        (),
        Shared(8 * plan.buffer * tile.elements, is_all=True),
        **options,
    )
