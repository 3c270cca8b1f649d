"""Attention's gradients, in two kernels that compute the weights again and need no atomics.

A tile of queries sums over the keys that it lists, and a tile of keys over the queries that it
lists. The gradient of a score is `weight * (grad . value - mean)`, where `mean = grad . out`.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.attention import tiles
from meshfuse.kernels.attention.non_finite import spread_backward, taint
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
from meshfuse.kernels.runtime.replay import scratch


@triton.jit
def score_gradients(
    weights: tl.tensor,
    slopes: tl.tensor,
    is_seen: tl.tensor,
    PARTS: tl.constexpr,
    ADDED: tl.constexpr,
) -> tl.tensor:
    """A query's only key has none. Its slope is a rounding error, which float32 would show."""
    if PARTS == 0:
        weights = tl.where(weights > 0.999999, 0.0, weights)
    products = weights * slopes
    if not ADDED:  # a score that the mask replaced has none either, even if its slope is NaN
        products = tl.where(is_seen, products, 0.0)
    return products


@triton.jit
def query_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    grad_q: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    marks: tl.tensor,
    plan: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    ADDED: tl.constexpr,
) -> None:
    batch, head, query, own = claim_tile(plan, sizes)
    count, listed, bits = own
    queries = load_rows(head_of(q, strides[0], batch, head), query, SIZE, PADDED)
    keys, values = head_of(k, strides[1], batch, head), head_of(v, strides[2], batch, head)
    grads = load_rows(head_of(grad, strides[3], batch, head), query, SIZE, PADDED)
    results = load_rows(head_of(out, strides[4], batch, head), query, SIZE, PADDED)
    line = (batch * sizes[0] + head) * sizes[1]
    mean = tl.sum(grads.to(tl.float32) * results.to(tl.float32), 1)
    tl.store(means + line + query, mean, query >= 0)
    # The mean stands for the result and its gradient, and through the result for q and v.
    tl.store(marks + tl.program_id(0), tl.sum(taint(mean)))
    log_total = tl.load(log_totals + line + query, query >= 0, 0.0)
    total = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, count, STEP):
        key = tl.load(listed + start + tl.arange(0, STEP))
        rows = load_rows(keys, key, SIZE, PADDED)
        weights = tl.exp2(inner_products(queries, rows) * (scale * LOG2_E) - log_total[:, None])
        is_seen = seen_pairs(bits, start, STEP)
        weights = tl.where(is_seen, weights, 0.0)
        slopes = inner_products(grads, load_rows(values, key, SIZE, PADDED)) - mean[:, None]
        of_scores = score_gradients(weights, slopes, is_seen, PARTS, ADDED)
        total = add_weighted(total, of_scores, rows, PARTS)
    store_rows(head_of(grad_q, strides[5], batch, head), query, total * scale, SIZE)


@triton.jit(do_not_specialize=["queries"])
def key_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    addresses: tl.tensor,
    marks: tl.tensor,
    plan: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    queries: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    ADDED: tl.constexpr,
) -> None:
    batch, head, key, own = claim_tile(plan, sizes)
    count, listed, bits = own
    address = key
    if addresses is not None:
        address = tl.load(addresses + batch * sizes[1] + key, key >= 0, -1)
    keys = load_rows(head_of(k, strides[1], batch, head), address, SIZE, PADDED)
    values = load_rows(head_of(v, strides[2], batch, head), address, SIZE, PADDED)
    tl.store(marks + tl.program_id(0), tl.sum(taint(keys)))
    all_queries = head_of(q, strides[0], batch, head)
    all_grads = head_of(grad, strides[3], batch, head)
    line = (batch * sizes[0] + head) * queries
    of_keys = tl.zeros((TILE, PADDED), tl.float32)
    of_values = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, count, STEP):
        query = tl.load(listed + start + tl.arange(0, STEP))
        rows = load_rows(all_queries, query, SIZE, PADDED)
        grads = load_rows(all_grads, query, SIZE, PADDED)
        log_total = tl.load(log_totals + line + query, query >= 0, 0.0)
        mean = tl.load(means + line + query, query >= 0, 0.0)
        weights = tl.exp2(inner_products(keys, rows) * (scale * LOG2_E) - log_total[None, :])
        is_seen = seen_pairs(bits, start, STEP)
        weights = tl.where(is_seen, weights, 0.0)
        # The weights are positive, so their rounding errors cancel nothing and one part is enough.
        of_values = add_weighted(of_values, weights, grads, 1 if PARTS else 0)
        slopes = inner_products(values, grads) - mean[None, :]
        of_scores = score_gradients(weights, slopes, is_seen, PARTS, ADDED)
        of_keys = add_weighted(of_keys, of_scores, rows, PARTS)
    store_rows(head_of(grad_k, strides[4], batch, head), key, of_keys * scale, SIZE)
    store_rows(head_of(grad_v, strides[5], batch, head), key, of_values, SIZE)


def attend_backward(
    operands: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    saved: tuple[Tensor, Tensor],
    plans: tuple[tuple[Tensor, ...], tuple[Tensor, ...]],
    addresses: Tensor | None,
    how: Arithmetic,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> None:
    """`saved` are forward's outputs, and `plans` those of the mask and of its transpose."""
    given = q, k, _, grad = tuple(map(tiles.readable, (*operands, grad)))
    (out, log_totals), (by_query, by_key), (grad_q, *of_keys) = saved, plans, outputs
    sums = log_totals, scratch(log_totals, *log_totals.shape)  # and the means
    matrices = *given, tiles.readable(out), grad_q
    query_marks = launch_tiles(query_gradient_kernel, "queries", matrices, sums, by_query, (), how)
    matrices, others, counts = (*given, *of_keys), (*sums, addresses), (q.shape[2],)
    key_marks = launch_tiles(key_gradient_kernel, "keys", matrices, others, by_key, counts, how)
    spread_backward((q, k, grad, *outputs), (*others, query_marks, key_marks), how)
