"""What the forward and backward kernels share: finding a tile's rows and list, and products.

A matrix of rows is [batch, heads, rows, size]. It comes with its first three strides in units of
8 elements, from which the compiler knows that each row can be read 128 bits at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import is_hopper, launch, power_of_two
from meshfuse.kernels.runtime.limits import MASK_TILE, interpreting
from meshfuse.kernels.runtime.replay import scratch

TILE = tl.constexpr(MASK_TILE)
# Six products of bfloat16 parts are as accurate as float32. Three of TF32 parts are slower, and
# with eight warps Triton 3.6 makes them read out of bounds.
PRECISE = tl.constexpr("ieee" if interpreting() else "bf16x6")
LOG2_E = tl.constexpr(1.4426950408889634)


class Tuning(NamedTuple):
    step: int  # listed rows that are taken at a time; it divides the tile
    warps: int
    stages: int


class Arithmetic(NamedTuple):
    scale: float
    parts: int  # see `add_weighted`
    is_added: bool  # whether the program adds its mask to the scores, or puts -inf in their place
    is_spelled_out: bool  # then a row of -inf has NaN for its weights, and otherwise zeros


def choose_tuning(kernel: str, size: int, parts: int) -> Tuning:
    """The list is read a stage ahead of the rows that it names, so five stages buffer thrice."""
    is_wide = size > 64
    if parts == 0:  # float32 rows, each split in three for the tensor cores
        return Tuning(16 if is_wide and kernel != "forward" else 32, 4, 1)
    # The keys' kernel holds two gradients in registers.
    return Tuning(32, 8 if kernel == "keys" and is_wide and not is_hopper() else 4, 5)


def padded_size(rows: Tensor) -> int:
    return max(power_of_two(rows.shape[3]), 16)


def readable(rows: Tensor) -> Tensor:
    """`rows`, or a copy if they are not aligned."""
    steps = (step for step, size in zip(rows.stride()[:3], rows.shape, strict=False) if size > 1)
    is_aligned = rows.stride(3) == 1 and all(step % 8 == 0 for step in steps)
    is_aligned = is_aligned and rows.data_ptr() % 16 == 0
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def strides(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    """An axis of size one is broadcast."""
    return tuple(
        tuple(t.stride(axis) // 8 * (t.shape[axis] > 1) for axis in range(3)) for t in tensors
    )


def launch_tiles(
    kernel: Any,
    name: str,
    matrices: tuple[Tensor, ...],
    others: tuple[Tensor | None, ...],
    plan: tuple[Tensor, ...],
    counts: tuple[int, ...],
    how: Arithmetic,
) -> Tensor:
    """Run a program for each tile of `plan`, in each batch entry and head of the first matrix.

    Returns a mark for each program; see `non_finite`.
    """
    (batch, heads, _, size), (order, _, listed, _) = matrices[0].shape, plan
    mask_batch, mask_heads, tiles, capacity = listed.shape
    # A mask with one batch entry, or with one head, serves all.
    sizes = heads, order.shape[2], capacity, mask_heads * (mask_batch > 1), int(mask_heads > 1)
    tuning, marks = choose_tuning(name, size, how.parts), scratch(order, batch, heads, tiles)
    launch(
        kernel,
        marks.numel(),
        (*matrices, *others, marks, plan),
        (strides(*matrices), sizes, *counts, how.scale),
        (size, padded_size(matrices[0]), tuning.step, how.parts, how.is_added),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
    )
    return marks


@triton.jit
def claim_tile(plan: tl.tuple, sizes: tl.tuple) -> tl.tuple:
    """This program's batch entry and head; its rows, or -1; and its list.

    Programs that follow each other take the same head, so they find its rows in the cache.
    """
    order, counts, listed, bits = plan
    heads, rows, capacity, batch_step, head_step = sizes
    tiles = tl.cdiv(rows, TILE)
    tile, line = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = line // heads, line % heads
    matrix = batch * batch_step + head * head_step
    slot = tile * TILE + tl.arange(0, TILE)
    row = tl.load(order + matrix * rows + slot, slot < rows, -1)
    own = matrix * tiles + tile
    return batch, head, row, (tl.load(counts + own), listed + own * capacity, bits + own * capacity)


@triton.jit
def head_of(tensor: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    return tensor + (batch * strides[0] + head * strides[1]) * 8, strides[2]


@triton.jit
def places(matrix: tl.tuple, row: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, PADDED)[None, :]
    pointers = matrix[0] + (row.to(tl.int64) * matrix[1] * 8)[:, None] + column
    return pointers, (row >= 0)[:, None] & (column < SIZE)


@triton.jit
def load_rows(
    matrix: tl.tuple, row: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Row -1 is zeros."""
    pointers, live = places(matrix, row, SIZE, PADDED)
    return tl.load(pointers, live, 0.0)


@triton.jit
def store_rows(matrix: tl.tuple, row: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    pointers, live = places(matrix, row, SIZE, values.shape[1])
    tl.store(pointers, values, live)


@triton.jit
def seen_pairs(bits: tl.tensor, start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Whether each row of the tile meets each of the listed rows from `start` on."""
    first = tl.cast(start, tl.int32) // TILE * TILE
    word = tl.load(bits + first + tl.arange(0, TILE)) >> (start - first)
    return (word[:, None] >> tl.arange(0, STEP)[None, :]).to(tl.int32) & 1 != 0


@triton.jit
def inner_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of each row of `a` with each row of `b`. Half-precision products are exact in float32."""
    if a.dtype == tl.float32 or b.dtype == tl.float32:
        products = tl.dot(a.to(tl.float32), tl.trans(b.to(tl.float32)), input_precision=PRECISE)
    else:
        products = tl.dot(a, tl.trans(b))
    return products


@triton.jit
def add_weighted(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """total + weights @ rows, with the float32 weights as PARTS terms in the rows' precision.

    With PARTS = 0 the product has the accuracy of float32.
    """
    if PARTS == 0:
        total += tl.dot(weights, rows.to(tl.float32), input_precision=PRECISE)
    else:
        high = weights.to(rows.dtype)
        if PARTS == 2:
            total = tl.dot((weights - high.to(tl.float32)).to(rows.dtype), rows, total)
        total = tl.dot(high, rows, total)
    return total
