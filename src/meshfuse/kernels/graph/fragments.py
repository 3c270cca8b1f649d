"""Moving rows between memory and a tensor core's registers, with nothing in between.

Of a matmul's tile, a thread holds two rows, and in each of those two of every eight columns. Triton
would load whole rows and rearrange them in shared memory, where all warps wait for each other.

But a layer does not care in which order its columns come, if its weight has the same order. So here
a thread loads eight neighbouring numbers of each of its rows, and calls them its columns of the
next 32. `columns` gives that order. The reshapes below only say so to Triton, and move no data.

A *pair* is a tuple of two vectors with an entry for each thread: one for each of its rows.
"""

import triton
import triton.language as tl

from meshfuse.kernels.graph.pointwise import IS_COMPILED

_AND = tl.constexpr("and.b32 $0, $1, $2;")
_TO_BFLOAT16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_TO_FLOAT16 = tl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")
_FROM_BFLOAT16 = tl.constexpr(
    "{.reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, -65536;}"
)
_SWAP = tl.constexpr(
    """{.reg .b32 x; .reg .pred p; mov.u32 x, %laneid; and.b32 x, x, 2; setp.ne.u32 p, x, 0;
    selp.b32 x, $2, $3, p; shfl.sync.bfly.b32 x, x, 2, 31, -1;
    .reg .b32 y; selp.b32 y, x, $2, p; selp.b32 $1, $3, x, p; mov.b32 $0, y;}"""
)
_FROM_FLOAT16 = tl.constexpr(
    "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
)


@triton.jit
def narrow(block: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`block.to(DTYPE)`. Left to itself, the compiler takes a register's two halves one by one."""
    if IS_COMPILED and block.dtype == tl.float32 and not DTYPE.is_fp32():
        if DTYPE.is_bf16():
            block = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,r,r", [block], tl.bfloat16, True, 2)
        else:
            block = tl.inline_asm_elementwise(_TO_FLOAT16, "=r,r,r", [block], tl.float16, True, 2)
    return block.to(DTYPE)


@triton.jit
def widen(block: tl.tensor) -> tl.tensor:
    """The reverse, as float32."""
    if IS_COMPILED and (block.dtype == tl.bfloat16 or block.dtype == tl.float16):
        CODE: tl.constexpr = _FROM_BFLOAT16 if block.dtype == tl.bfloat16 else _FROM_FLOAT16
        block = tl.inline_asm_elementwise(CODE, "=r,=r,r", [block], tl.float32, True, 2)
    return block.to(tl.float32)


@triton.jit
def only(is_kept: tl.tensor, block: tl.tensor) -> tl.tensor:
    """`where(is_kept, block, 0)`, two halves at a time."""
    if IS_COMPILED and block.dtype != tl.float32:
        bits = tl.broadcast_to(tl.where(is_kept, -1, 0).to(tl.int16), block.shape)
        block = tl.inline_asm_elementwise(_AND, "=r,r,r", [block, bits], block.dtype, True, 2)
    else:
        block = tl.where(is_kept, block, 0.0).to(block.dtype)
    return block


@triton.jit
def own_rows(ROWS: tl.constexpr) -> tl.tuple:
    """The pair of each thread's rows in a tile."""
    thread = tl.arange(0, 2 * ROWS)
    upper = thread // 32 * 16 + thread % 32 // 4
    return upper, upper + 8


@triton.jit
def columns(FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Where in memory each column of a block is."""
    column = tl.arange(0, SIZE)
    return FIRST + column // 32 * 32 + column % 8 // 2 * 8 + column % 32 // 8 * 2 + column % 2


@triton.jit
def stacked(pair: tl.tuple) -> tl.tensor:
    """[rows of a thread, 1, threads]. A pair may have one vector only, where both are the same."""
    both = pair[0][None, :] if len(pair) == 1 else tl.trans(tl.join(pair[0], pair[1]))
    return both[:, None, :]


@triton.jit
def vectors(
    starts: tl.tuple,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    SWAPS: tl.constexpr,
) -> tl.tuple:
    """Pointers [accesses * threads, VECTOR] to a block, and a row's columns [1, vectors, threads].

    With SWAPS they are for a block that is `_swapped`.
    """
    thread = tl.arange(0, starts[0].shape[0])[None, None, :]
    vector = tl.arange(0, SIZE // (4 * VECTOR))[None, :, None]
    if SWAPS:
        own, step = thread % 2 * 8 + thread % 4 // 2 * 4, FIRST + vector * 16
    else:
        own = thread % 4 * 8
        step = FIRST + vector // (8 // VECTOR) * 32 + vector % (8 // VECTOR) * VECTOR
    first = stacked(starts) + own + step
    BYTES: tl.constexpr = VECTOR * max(starts[0].dtype.element_ty.primitive_bitwidth // 8, 1)
    pointers = tl.reshape(first, (first.numel, 1)) + tl.arange(0, VECTOR)[None, :]
    return tl.multiple_of(pointers, (BYTES, BYTES)), own + step


@triton.jit
def _swapped(block: tl.tensor) -> tl.tensor:
    """The first two threads of a row give their second vector for the first of the other two.

    Eight float32 numbers take two stores, each of which would otherwise write halves of sectors.
    """
    ROWS: tl.constexpr = block.shape[0]
    parts = tl.reshape(block, (ROWS, block.shape[1] // 32, 2, 2, 2, 4))
    if IS_COMPILED:
        first, second = tl.split(tl.permute(parts, (0, 1, 3, 4, 5, 2)))
        first, second = tl.inline_asm_elementwise(
            _SWAP, "=r,=r,r,r", [first, second], (tl.float32, tl.float32), True, 1
        )
        parts = tl.permute(tl.join(first, second), (0, 1, 5, 2, 3, 4))
    else:
        parts = tl.permute(parts, (0, 1, 4, 3, 2, 5))
    return tl.reshape(parts, block.shape)


@triton.jit
def as_tile(
    block: tl.tensor,
    OWN: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """[rows, SIZE] from the vectors of each thread's OWN rows: two, or one that stands for both."""
    # The axes: upper or lower row, 32 columns, vector, warp, row, thread, within a vector.
    block = tl.reshape(block, (OWN, SIZE // 32, 8 // VECTOR, WARPS, 8, 4, VECTOR))
    block = tl.broadcast_to(block, (2, SIZE // 32, 8 // VECTOR, WARPS, 8, 4, VECTOR))
    block = tl.reshape(tl.permute(block, (3, 0, 4, 1, 5, 2, 6)), (16 * WARPS, SIZE // 32, 4, 4, 2))
    return tl.reshape(tl.permute(block, (0, 1, 3, 2, 4)), (16 * WARPS, SIZE))


@triton.jit
def load_block(
    starts: tl.tuple,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDENS: tl.constexpr,
    IS_AGAIN: tl.constexpr,
) -> tl.tensor:
    """[rows, SIZE] from a pair of pointers to rows."""
    POLICY: tl.constexpr = "evict_first" if IS_AGAIN else ""  # so the two loads are not merged
    WARPS: tl.constexpr = starts[0].shape[0] // 32
    pointers, column = vectors(starts, FIRST, SIZE, VECTOR, False)
    if FIRST + SIZE > WIDTH:
        inside = tl.broadcast_to(column < WIDTH, (len(starts), column.shape[1], 32 * WARPS))
        block = tl.load(
            pointers, tl.reshape(inside, (inside.numel, 1)), other=0, eviction_policy=POLICY
        )
    else:
        block = tl.load(pointers, eviction_policy=POLICY)
    if WIDENS:
        block = widen(block) if VECTOR > 1 else block.to(tl.float32)
    return as_tile(block, len(starts), SIZE, VECTOR, WARPS)


@triton.jit
def store_block(
    block: tl.tensor,
    starts: tl.tuple,
    live: tl.tuple,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """The reverse of `load_block`, for the pair of rows that are `live`."""
    WARPS: tl.constexpr = block.shape[0] // 16
    SIZE: tl.constexpr = block.shape[1]
    SWAPS: tl.constexpr = VECTOR == 4 and starts[0].dtype.element_ty == tl.float32
    pointers, column = vectors(starts, FIRST, SIZE, VECTOR, SWAPS)
    block = narrow(block, pointers.dtype.element_ty)
    if SWAPS:
        block = _swapped(block)
    block = tl.permute(tl.reshape(block, (16 * WARPS, SIZE // 32, 4, 4, 2)), (0, 1, 3, 2, 4))
    block = tl.reshape(block, (WARPS, 2, 8, SIZE // 32, 4, 8 // VECTOR, VECTOR))
    block = tl.reshape(tl.permute(block, (1, 3, 5, 0, 2, 4, 6)), pointers.shape)
    mask = tl.broadcast_to(stacked(live), (2, column.shape[1], 32 * WARPS))
    if FIRST + SIZE > WIDTH:
        mask &= column < WIDTH
    tl.store(pointers, block, tl.reshape(mask, (mask.numel, 1)))


@triton.jit
def as_column(pair: tl.tuple) -> tl.tensor:
    """[rows, 1] from a pair on which the four threads of each row agree."""
    WARPS: tl.constexpr = pair[0].shape[0] // 32
    numbers = tl.permute(tl.reshape(tl.join(pair[0], pair[1]), (WARPS, 8, 4, 2)), (0, 3, 1, 2))
    numbers = tl.reshape(numbers, (16 * WARPS, 4))
    return tl.sum(tl.where(tl.arange(0, 4)[None, :] == 0, numbers, 0), 1)[:, None]


@triton.jit
def load_column(starts: tl.tuple) -> tl.tensor:
    """For rows of one number."""
    upper = tl.load(starts[0]).to(tl.float32)
    lower = tl.load(starts[1]).to(tl.float32) if len(starts) > 1 else upper
    return as_column((upper, lower))


@triton.jit
def store_column(column: tl.tensor, starts: tl.tuple, live: tl.tuple) -> None:
    THREADS: tl.constexpr = starts[0].shape[0]
    numbers = tl.reshape(tl.broadcast_to(column, (THREADS // 2, 4)), (THREADS // 32, 2, 8, 4))
    halves = tl.split(tl.reshape(tl.permute(numbers, (0, 2, 3, 1)), (THREADS, 2)))
    for i in tl.static_range(2):
        tl.store(starts[i], halves[i], live[i] & (tl.arange(0, THREADS) % 4 == 0))
