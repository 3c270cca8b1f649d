"""Fetching the next tile's rows into shared memory while this tile is computed.

A multiprocessor has eight warps here, and they would all wait for their loads at the same time.
Nor have they the registers to load ahead. So each thread copies what it will need to places of its
own in shared memory, without waiting, and takes it from there a tile later. No thread reads
another's places, so there is no barrier.

Triton's interpreter has no assembler. There the places are in ordinary memory.
"""

import triton
import triton.language as tl

from meshfuse.kernels.graph.fragments import as_tile, first_of_vectors, vectors
from meshfuse.kernels.graph.pointwise import IS_COMPILED

# The launch asks for more shared memory than Triton needs, and the buffer is at the end. Triton
# declares `global_smem` only in a kernel for which it needs some, such as one with a matmul.
_END = tl.constexpr(
    "{ .reg .b32 s; mov.u32 s, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, s; }"
)
_COPY = tl.constexpr("cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;")
_READ = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$8];")
_REGISTERS = tl.constexpr("=r,=r,=r,=r" + ",r" * 12)  # a vector, another, and eight addresses
_COMMIT = tl.constexpr("cp.async.commit_group;")
_WAIT = tl.constexpr("cp.async.wait_group $1;")
VECTOR = tl.constexpr(8)  # numbers of half precision


@triton.jit
def find_buffer(spare: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """`spare` is the interpreter's, with BYTES for each program."""
    if IS_COMPILED:
        buffer = tl.inline_asm_elementwise(_END, "=r", [], tl.int32, False, 1) - BYTES
    else:
        buffer = spare + tl.program_id(0) * BYTES
    return buffer


@triton.jit
def wait_for_blocks(LATER: tl.constexpr) -> None:
    """Wait until all but the last so many blocks have arrived."""
    if IS_COMPILED:
        tl.inline_asm_elementwise(_WAIT, "=r,n", [tl.full((), LATER, tl.int32)], tl.int32, False, 1)


@triton.jit
def fetch_block(
    buffer: tl.tensor,
    starts: tl.tuple,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Start to copy what `load_block` would load. The rows are aligned to 16 bytes."""
    source, column = first_of_vectors(starts, FIRST, SIZE, VECTOR)
    COUNT: tl.constexpr = source.shape[1]
    THREADS: tl.constexpr = source.shape[2]
    access = tl.arange(0, 2)[:, None, None] * COUNT + tl.arange(0, COUNT)[:, None]
    places = buffer + 16 * tl.arange(0, THREADS) + 16 * THREADS * access
    size = tl.where(column < WIDTH, 16, 0) if FIRST + SIZE > WIDTH else tl.full((), 16, tl.int32)
    if IS_COMPILED:
        given = places, source.to(tl.int64), size
        tl.inline_asm_elementwise(_COPY, "=r,r,l,r", given, tl.int32, False, 1)
        tl.inline_asm_elementwise(_COMMIT, "=r", [], tl.int32, False, 1)
    else:
        within = tl.arange(0, VECTOR)[:, None, None, None]
        values = tl.load(source[None] + within, within < size, other=0)
        tl.store(places.to(source.dtype)[None] + within, values)


@triton.jit
def fetched_block(
    buffer: tl.tensor, starts: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[rows, SIZE], once the block has arrived from the rows at `starts`."""
    pointers, _ = vectors(starts, FIRST, SIZE, VECTOR)
    places = buffer + 16 * tl.arange(0, pointers.shape[0])[:, None]
    if IS_COMPILED:
        # Only a load makes Triton give each thread a whole vector. Nothing reads its result, so the
        # assembler removes it. Its mask is false in any case.
        shaped = tl.load(pointers, tl.program_id(0) < 0)
        block = tl.inline_asm_elementwise(
            _READ, _REGISTERS, [shaped, places], shaped.dtype, False, VECTOR
        )
    else:
        block = tl.load(places.to(pointers.dtype) + tl.arange(0, VECTOR)[None, :])
    return as_tile(block, 2, SIZE, VECTOR, starts[0].shape[0] // 32)
