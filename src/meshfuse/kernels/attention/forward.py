"""Attention for a tile of queries, by an online softmax over the keys that the tile lists."""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.attention import tiles
from meshfuse.kernels.attention.non_finite import spread
from meshfuse.kernels.attention.tiles import (
    LOG2_E,
    TILE,
    Arithmetic,
    add_weighted,
    claim_tile,
    head_of,
    inner_products,
    launch_tiles,
    load_rows,
    seen_pairs,
    store_rows,
)


@triton.jit(do_not_specialize=["key_rows", "span"])
def attend_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    marks: tl.tensor,
    plan: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    key_rows: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    ADDED: tl.constexpr,
) -> None:
    batch, head, query, own = claim_tile(plan, sizes)
    count, listed, bits = own
    keys, values = head_of(k, strides[1], batch, head), head_of(v, strides[2], batch, head)
    # Some keys are in no list, so the programs that share these keys divide them for the marks.
    tiles = tl.cdiv(sizes[1], TILE)
    first = ((batch % span).to(tl.int32) * tiles + tl.program_id(0) % tiles) * TILE
    queries = load_rows(head_of(q, strides[0], batch, head), query, SIZE, PADDED)
    taints = queries * 0
    for start in tl.range(first, key_rows, span * tiles * TILE, num_stages=1):
        key = tl.minimum(start + tl.arange(0, TILE), key_rows - 1)
        taints += load_rows(keys, key, SIZE, PADDED) * 0
        taints += load_rows(values, key, SIZE, PADDED) * 0
    tl.store(marks + tl.program_id(0), tl.sum(taints.to(tl.float32)))

    top = tl.full((TILE,), -3e38, tl.float32)  # finite, or a query with no key yet would get NaN
    total = tl.zeros((TILE,), tl.float32)
    result = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, count, STEP):
        key = tl.load(listed + start + tl.arange(0, STEP))
        scores = inner_products(queries, load_rows(keys, key, SIZE, PADDED)) * (scale * LOG2_E)
        scores = tl.where(seen_pairs(bits, start, STEP), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
        top, total = higher, total * kept + tl.sum(weights, 1)
        rows = load_rows(values, key, SIZE, PADDED)
        result = add_weighted(result * kept[:, None], weights, rows, PARTS)
    total = tl.where(total == 0, 1.0, total)
    store_rows(head_of(out, strides[3], batch, head), query, result / total[:, None], SIZE)
    line = (batch * sizes[0] + head) * sizes[1]
    tl.store(log_totals + line + query, top + tl.log2(total), query >= 0)


def attend(
    operands: tuple[Tensor, Tensor, Tensor],
    plan: tuple[Tensor, ...],
    addresses: Tensor | None,
    how: Arithmetic,
    outputs: tuple[Tensor, Tensor],
) -> None:
    """Fill the result, and the logarithm to base 2 of each softmax's denominator."""
    (q, k, v), (out, log_totals) = map(tiles.readable, operands), outputs
    span = len(q) // len(k)  # a band's table serves the whole batch
    given = (q, k, v, out), (log_totals,), plan, (k.shape[2], span), how
    marks = launch_tiles(attend_kernel, "forward", *given)
    spread((q, k, v, out), log_totals, addresses, marks, span, how)
