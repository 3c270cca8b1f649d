"""The matmuls of a tile of rows: by a weight on chip, and those that sum over the rows.

All blocks have their columns in the order of `fragments.columns`.
"""

import triton
import triton.language as tl

from meshfuse.kernels.graph.pointwise import IS_COMPILED


@triton.jit
def as_operand(block: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 is rounded to TF32, where a tensor core would cut the further bits off."""
    block = block.to(DTYPE)
    if DTYPE.is_fp32() and IS_COMPILED:
        bits = tl.inline_asm_elementwise(
            "cvt.rn.tf32.f32 $0, $1;", "=r,r", [block], tl.int32, True, 1
        )
        block = bits.to(tl.float32, bitcast=True)
    return block


@triton.jit
def _for_tf32(block: tl.tensor) -> tl.tensor:
    """A thread's columns of a TF32 operand are four apart, where a result's are neighbours."""
    eights = tl.reshape(block, (block.shape[0], block.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(eights, (0, 1, 3, 2)), block.shape)


@triton.jit
def _reordered(matrix: tl.tensor) -> tl.tensor:
    """Both axes from memory's order to that of `fragments.columns`, or back.

    Memory itself is read and written in its own order, since single numbers would take long.
    """
    parts = tl.reshape(matrix, (matrix.shape[0] // 32, 4, 4, 2, matrix.shape[1] // 32, 4, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4, 6, 5, 7)), matrix.shape)


@triton.jit
def load_weight(
    weight: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A block [depth, width]. A side is its first entry and size, and the weight's length and
    stride along it."""
    k, n = DOWN[0] + tl.arange(0, DOWN[1]), ACROSS[0] + tl.arange(0, ACROSS[1])
    inside = (k < DOWN[2])[:, None] & (n < ACROSS[2])[None, :]
    offsets = k[:, None].to(tl.int64) * DOWN[3] + n[None, :].to(tl.int64) * ACROSS[3]
    block = _reordered(as_operand(tl.load(weight + offsets, inside, other=0), DTYPE))
    return tl.trans(_for_tf32(tl.trans(block))) if DTYPE.is_fp32() else block


@triton.jit
def multiply(x: tl.tensor, weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(_for_tf32(x) if x.dtype == tl.float32 else x, weight, total)


@triton.jit
def store_outer(
    total: tl.tensor, out: tl.tensor, FIRSTS: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    n = FIRSTS[0] + tl.arange(0, total.shape[0])[:, None]
    k = FIRSTS[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + n * SHAPE[1] + k, _reordered(total), (n < SHAPE[0]) & (k < SHAPE[1]))


@triton.jit
def add_columns(block: tl.tensor, is_live: tl.tensor, totals: tl.tensor) -> tl.tensor:
    """`totals` [size / 32, threads] plus the sums of each warp's live rows.

    `tl.sum` would give each of a column's eight threads the sum, in eight times the registers.
    So those threads first swap their numbers, until each has all of an eighth of the columns.
    """
    WARPS: tl.constexpr = block.shape[0] // 16
    COUNT: tl.constexpr = block.shape[1] // 32
    block = tl.sum(tl.reshape(tl.where(is_live, block, 0.0), (WARPS, 2, 8, COUNT, 4, 4, 2)), 1)
    block = tl.permute(block, (2, 0, 3, 5, 4, 1))
    for _ in tl.static_range(3):  # a split needs its last axis within one thread
        left, right = tl.split(tl.reshape(block, (block.numel // 2, 2)))
        block = left + right
    return totals + tl.reshape(block, totals.shape)


@triton.jit
def store_columns(
    totals: tl.tensor, out: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    sums = tl.sum(tl.reshape(totals, (totals.shape[0], totals.shape[1] // 32, 32)), 1)
    lane = tl.arange(0, 32)[None, :]
    column = FIRST + tl.arange(0, totals.shape[0])[:, None] * 32 + lane % 4 * 8 + lane // 4
    tl.store(out + column, sums, column < WIDTH)
