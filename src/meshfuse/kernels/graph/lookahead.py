"""Fetching rows into shared memory while earlier ones are computed, and keeping parameters there.

A multiprocessor has eight warps here, and they would all wait for their loads at the same time.
Nor have they the registers to load ahead. So each thread copies what it will need to places of its
own in shared memory, without waiting, and takes it from there later. Only the four threads of a row
read each other's places, so no warp waits for another.

The L1 cache answers loads in their order. Even a hit would wait for all copies before it, so
parameters too are read from shared memory.

Triton's interpreter has no assembler. There the places are in ordinary memory.
"""

import triton
import triton.language as tl

from meshfuse.kernels.graph.fragments import as_tile, stacked, vectors
from meshfuse.kernels.graph.pointwise import IS_COMPILED

# The launch asks for more shared memory than Triton needs, and the buffer is at the end. Triton
# declares `global_smem` only in a kernel for which it needs some, such as one with a matmul.
_END = tl.constexpr(
    "{ .reg .b32 s; mov.u32 s, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, s; }"
)
_COPY = tl.constexpr("cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;")
_READ = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$8];")
_WRITE = tl.constexpr("st.shared.b32 [$1], $2;")
_COMMIT = tl.constexpr("cp.async.commit_group;")
_WAIT = tl.constexpr("cp.async.wait_group $1;")
_MEET = tl.constexpr("bar.warp.sync -1;")


@triton.jit
def find_buffer(spare: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """`spare` is the interpreter's, with BYTES for each program."""
    if IS_COMPILED:
        buffer = tl.inline_asm_elementwise(_END, "=r", [], tl.int32, False, 1) - BYTES
    else:
        buffer = spare + tl.program_id(0) * BYTES
    return buffer


@triton.jit
def order_accesses() -> None:
    """The warp's accesses to memory before this take place before those after it."""
    if IS_COMPILED:
        tl.inline_asm_elementwise(_MEET, "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_blocks(LATER: tl.constexpr) -> None:
    """Wait until all but the last so many blocks have arrived."""
    if IS_COMPILED:
        tl.inline_asm_elementwise(_WAIT, "=r,n", [tl.full((), LATER, tl.int32)], tl.int32, False, 1)


@triton.jit
def _places(
    buffer: tl.tensor, vector: tl.tensor, thread: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """[rows of a thread, vectors, threads]: where a thread copies each of its COUNT vectors to."""
    access = tl.arange(0, 2)[:, None, None] * COUNT + vector
    return buffer + 16 * thread + 16 * thread.shape[2] * access


@triton.jit
def fetch_block(
    buffer: tl.tensor,
    starts: tl.tuple,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Start to copy what `load_block` would load. The rows are aligned to 16 bytes.

    A row's four threads copy 64 adjacent bytes in their order. In any other, each thread's copy
    becomes a request of its own, and the stage takes up to twice as long.
    """
    VECTOR: tl.constexpr = 128 // starts[0].dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = SIZE // (4 * VECTOR)
    vector = tl.arange(0, COUNT)[None, :, None]
    thread = tl.arange(0, starts[0].shape[0])[None, None, :]
    own, step = thread % 4 * VECTOR, FIRST + vector * 4 * VECTOR
    source, places = stacked(starts) + own + step, _places(buffer, vector, thread, COUNT)
    is_ragged: tl.constexpr = FIRST + SIZE > WIDTH
    size = tl.where(own + step < WIDTH, 16, 0) if is_ragged else tl.full((), 16, tl.int32)
    if IS_COMPILED:
        given = places, source.to(tl.int64), size
        tl.inline_asm_elementwise(_COPY, "=r,r,l,r", given, tl.int32, False, 1)
        tl.inline_asm_elementwise(_COMMIT, "=r", [], tl.int32, False, 1)
    else:
        within = tl.arange(0, VECTOR)[:, None, None, None]
        values = tl.load(source[None] + within, within < size, other=0)
        tl.store(places.to(source.dtype)[None] + within, values)


@triton.jit
def _read(places: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A vector from each place, in the shape and dtype of a load from `like` [vectors, size]."""
    VECTOR: tl.constexpr = like.shape[1]
    places = tl.reshape(places, (places.numel, 1))
    if IS_COMPILED:
        # Only a load makes Triton give each thread a whole vector. Nothing reads its result, so the
        # assembler removes it. Its mask is false in any case.
        shaped = tl.load(like, tl.program_id(0) < 0)
        # A vector, another, and an address for each number.
        REGISTERS: tl.constexpr = "=r,=r,=r,=r" + ",r" * (4 + VECTOR.value)
        block = tl.inline_asm_elementwise(
            _READ, REGISTERS, [shaped, places], shaped.dtype, False, VECTOR
        )
    else:
        block = tl.load(places.to(like.dtype) + tl.arange(0, VECTOR)[None, :])
    return block


@triton.jit
def fetched_block(
    buffer: tl.tensor, starts: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[rows, SIZE], once the block has arrived from the rows at `starts`."""
    VECTOR: tl.constexpr = 128 // starts[0].dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = SIZE // (4 * VECTOR)
    THREADS: tl.constexpr = starts[0].shape[0]
    vector, thread = tl.arange(0, COUNT)[None, :, None], tl.arange(0, THREADS)[None, None, :]
    if VECTOR == 4:  # a thread's eight columns were then copied by two threads of its row
        copier = thread // 4 * 4 + thread % 2 * 2 + vector % 2
        vector, thread = vector // 2 * 2 + thread % 4 // 2, copier
        order_accesses()
    pointers, _ = vectors(starts, FIRST, SIZE, VECTOR, False)
    block = _read(_places(buffer, vector, thread, COUNT), pointers)
    if VECTOR == 4:
        order_accesses()
    return as_tile(block, 2, SIZE, VECTOR, THREADS // 32)


@triton.jit
def place_parameter(buffer: tl.tensor, parameter: tl.tensor, WIDTH: tl.constexpr) -> None:
    """As float32, and with zeros up to a multiple of 32."""
    for first in range(0, WIDTH, 32):
        column = first + tl.arange(0, 32)
        values = tl.load(parameter + column, column < WIDTH, other=0).to(tl.float32)
        places = buffer + 4 * column
        if IS_COMPILED:
            tl.inline_asm_elementwise(_WRITE, "=r,r,r", [places, values], tl.int32, False, 1)
        else:
            tl.store(places.to(tl.pointer_type(tl.float32)), values)


@triton.jit
def read_parameter(
    buffer: tl.tensor, parameter: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """[ROWS, SIZE], all of whose rows are the same."""
    start = parameter.to(tl.pointer_type(tl.float32)) + tl.zeros((2 * ROWS,), tl.int32)
    pointers, column = vectors((start,), 0, SIZE, 4, False)
    return as_tile(_read(buffer + 4 * column, pointers), 1, SIZE, 4, ROWS // 16)
