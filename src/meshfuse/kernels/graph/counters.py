"""A counter for each digit of a radix sort, in the shared memory of a program of one warp.

Triton's own `histogram` and `gather` keep such counters in registers, where every lane looks at
every counter for each row. Its interpreter has no assembler, and uses those. `counters` is then the
tile of counts, and otherwise their address.
"""

import triton
import triton.language as tl

from meshfuse.kernels.graph.pointwise import IS_COMPILED

DIGIT_BITS = tl.constexpr(9)
DIGITS = tl.constexpr(1 << DIGIT_BITS.value)
WARP = tl.constexpr(32)

_DECLARE = tl.constexpr(f"{{ .shared .align 16 .b32 own[{DIGITS.value}]; mov.u32 $0, own; }}")
_WRITE = tl.constexpr("st.shared.b32 [$1], $2;")
_READ = tl.constexpr("ld.shared.b32 $0, [$1];")
_INCREMENT = tl.constexpr("red.shared.add.u32 [$1], 1;")
# Of the lanes $1, keep those that agree with this lane on whether $2 is zero.
_AGREEING = tl.constexpr(
    "{ .reg .pred p; .reg .b32 v; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 v, p, -1;"
    " @!p not.b32 v, v; and.b32 $0, $1, v; }"
)
# The lanes $2 share the counter at $1. All read it, and then the first adds their number to it.
_TAKE = tl.constexpr(
    "{ .reg .pred first; .reg .b32 old, rank, all; mov.u32 rank, %lanemask_lt;"
    " and.b32 rank, rank, $2; popc.b32 rank, rank; popc.b32 all, $2; setp.eq.b32 first, rank, 0;"
    " ld.shared.b32 old, [$1]; bar.warp.sync -1; add.s32 all, all, old;"
    " @first st.shared.b32 [$1], all; bar.warp.sync -1; add.s32 $0, old, rank; }"
)


@triton.jit
def new_counters(counts: tl.tensor) -> tl.tensor:
    """They start at `counts` [DIGITS]."""
    if IS_COMPILED:
        counters = tl.inline_asm_elementwise(_DECLARE, "=r", [], tl.int32, False, 1)
        each = counters + 4 * tl.arange(0, DIGITS)
        tl.inline_asm_elementwise(_WRITE, "=r,r,r", [each, counts], tl.int32, False, 1)
        tl.debug_barrier()
    else:
        counters = counts
    return counters


@triton.jit
def histogram(digit: tl.tensor) -> tl.tensor:
    """How often each digit occurs."""
    if IS_COMPILED:
        counters = new_counters(tl.zeros([DIGITS], tl.int32))
        tl.inline_asm_elementwise(_INCREMENT, "=r,r", [counters + 4 * digit], tl.int32, False, 1)
        tl.debug_barrier()
        each = counters + 4 * tl.arange(0, DIGITS)
        counts = tl.inline_asm_elementwise(_READ, "=r,r", [each], tl.int32, False, 1)
    else:
        counts = tl.histogram(digit, DIGITS)
    return counts


@triton.jit
def count_off(counters: tl.tensor, digit: tl.tensor) -> tl.tuple:
    """Each lane in turn reads the counter of its `digit` [WARP] and adds one.

    Returns what the lanes read, and the counters.
    """
    if IS_COMPILED:
        peers = tl.full([WARP], -1, tl.int32)
        for bit in tl.static_range(DIGIT_BITS):
            given = peers, digit & (1 << bit)
            peers = tl.inline_asm_elementwise(_AGREEING, "=r,r,r", given, tl.int32, False, 1)
        own = counters + 4 * digit
        read = tl.inline_asm_elementwise(_TAKE, "=r,r,r", [own, peers], tl.int32, False, 1)
    else:
        lane = tl.arange(0, WARP)
        is_before = (digit[:, None] == digit[None, :]) & (lane[:, None] < lane[None, :])
        read = tl.gather(counters, digit, 0) + tl.sum(is_before.to(tl.int32), 0)
        counters += tl.histogram(digit, DIGITS)
    return read, counters
