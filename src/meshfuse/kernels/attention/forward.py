"""Attention for a tile of queries, by an online softmax over the keys that the tile lists."""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.attention import tiles
from meshfuse.kernels.attention.tiles import (
    LOG2_E,
    TILE,
    add_weighted,
    claim_tile,
    head_of,
    inner_products,
    load_rows,
    seen_pairs,
    store_rows,
)
from meshfuse.kernels.runtime.launch import launch


@triton.jit
def attend_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    plan: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    batch, head, query, own = claim_tile(plan, sizes)
    count, listed, bits = own
    queries = load_rows(head_of(q, strides[0], batch, head), query, SIZE, PADDED)
    keys, values = head_of(k, strides[1], batch, head), head_of(v, strides[2], batch, head)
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
    plan: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    parts: int,
    outputs: tuple[Tensor, Tensor],
) -> None:
    """Fill the result, and the logarithm to base 2 of each softmax's denominator."""
    q, k, v = map(tiles.readable, operands)
    batch, heads, queries, size = q.shape
    tuning = tiles.choose_tuning("forward", size, parts)
    sizes = tiles.plan_sizes(*plan[1:3], heads, queries)
    launch(
        attend_kernel,
        batch * heads * plan[1].shape[2],
        (q, k, v, *outputs, plan),
        (tiles.strides(q, k, v, outputs[0]), sizes, scale),
        (size, tiles.padded_size(q), tuning.step, parts),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
    )
