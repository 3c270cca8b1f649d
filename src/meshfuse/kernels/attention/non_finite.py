"""NaN and infinity in the pairs that attention skips.

PyTorch multiplies every pair, and gives a masked one the weight zero. Zero times NaN or infinity is
NaN, so such a value in any key, value, query or gradient spreads through its whole head. Our
kernels never meet most pairs. Instead each of their programs leaves a *mark*, which is NaN if its
share of the rows is not finite. The kernels here have one program for each batch entry and head.
It returns at once if the marks are clean, and otherwise writes the NaN that those pairs would give.
"""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.attention import tiles
from meshfuse.kernels.attention.tiles import TILE, Arithmetic, head_of, load_rows, store_rows
from meshfuse.kernels.runtime.launch import launch

_ROWS = tl.constexpr(16)  # that are taken at a time
_MARKS = tl.constexpr(256)


@triton.jit
def taint(values: tl.tensor) -> tl.tensor:
    """Zero where a value is finite, and NaN elsewhere."""
    return values.to(tl.float32) * 0.0


@triton.jit
def sum_marks(marks: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((_MARKS,), tl.float32)
    for start in range(0, count, _MARKS):
        at = start + tl.arange(0, _MARKS)
        total += tl.load(marks + at, at < count, 0.0)
    return tl.sum(total)


@triton.jit
def rows_from(start: tl.tensor, count: tl.tensor) -> tl.tensor:
    row = start + tl.arange(0, _ROWS)
    return tl.where(row < count, row, -1)


@triton.jit
def keys_from(
    start: tl.tensor, keys: tl.tensor, addresses: tl.tensor, batch: tl.tensor
) -> tl.tensor:
    """The rows in which these keys lie. Past the end, the last key is repeated."""
    key = tl.minimum(start + tl.arange(0, _ROWS), keys - 1)
    if addresses is not None:
        key = tl.load(addresses + batch * keys + key)
    return key


@triton.jit
def add_to_rows(
    matrix: tl.tuple, row: tl.tensor, taints: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    store_rows(matrix, row, load_rows(matrix, row, SIZE, PADDED).to(tl.float32) + taints, SIZE)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "span"])
def spread_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    addresses: tl.tensor,
    marks: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ADDED: tl.constexpr,
    SPELLED_OUT: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    batch, head, tiles = line // heads, line % heads, tl.cdiv(queries, TILE)
    found = tl.zeros((), tl.float32)
    for other in range(span):
        found += sum_marks(marks + ((batch // span * span + other) * heads + head) * tiles, tiles)
    if found == 0:
        return
    highest = tl.full((PADDED,), float("-inf"), tl.float32)
    lowest, of_values = -highest, tl.zeros((PADDED,), tl.float32)
    for start in range(0, keys, _ROWS):
        key = keys_from(start, keys, addresses, batch)
        rows = load_rows(head_of(k, strides[1], batch, head), key, SIZE, PADDED).to(tl.float32)
        highest = tl.maximum(highest, tl.max(tl.where(rows == rows, rows, float("inf")), 0))
        lowest = tl.minimum(lowest, tl.min(tl.where(rows == rows, rows, float("-inf")), 0))
        values = load_rows(head_of(v, strides[2], batch, head), key, SIZE, PADDED)
        of_values += tl.sum(taint(values), 0)
    for start in range(0, queries, _ROWS):
        query = rows_from(start, queries)
        log_total = tl.load(log_totals + line * queries + query, query >= 0, 0.0)
        of_weights = taint(log_total)
        if ADDED:  # A score with a term of +inf or NaN is NaN once -inf is added to it.
            rows = load_rows(head_of(q, strides[0], batch, head), query, SIZE, PADDED)
            rows = rows.to(tl.float32) * scale
            is_harmless = (rows * highest < float("inf")) & (rows * lowest < float("inf"))
            of_weights += tl.sum(taint(tl.where(is_harmless, 0.0, float("inf"))), 1)
        if SPELLED_OUT:
            of_weights += taint(tl.where(log_total < -2e38, float("inf"), 0.0))
        tl.store(log_totals + line * queries + query, log_total + of_weights, query >= 0)
        taints = of_weights[:, None] + of_values[None, :]
        add_to_rows(head_of(out, strides[3], batch, head), query, taints, SIZE, PADDED)


def spread(
    matrices: tuple[Tensor, ...],
    log_totals: Tensor,
    addresses: Tensor | None,
    marks: Tensor,
    span: int,
    how: Arithmetic,
) -> None:
    """`matrices` are q, k, v and the result. Runs of `span` batch entries share their keys."""
    batch, heads, queries, size = matrices[0].shape
    keys = matrices[1].shape[2] if addresses is None else addresses.numel() // batch
    launch(
        spread_kernel,
        batch * heads,
        (*matrices, log_totals, addresses, marks),
        (tiles.strides(*matrices), heads, queries, keys, span, how.scale),
        (size, tiles.padded_size(matrices[0]), how.is_added, how.is_spelled_out),
    )


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def spread_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    grad: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    addresses: tl.tensor,
    query_marks: tl.tensor,
    key_marks: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ADDED: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    batch, head = line // heads, line % heads
    query_tiles, key_tiles = tl.cdiv(queries, TILE), tl.cdiv(keys, TILE)
    found = sum_marks(query_marks + line * query_tiles, query_tiles)
    if found + sum_marks(key_marks + line * key_tiles, key_tiles) == 0:
        return
    for_q = tl.zeros((PADDED,), tl.float32)
    for_k, for_v = for_q, for_q
    for start in range(0, keys, _ROWS):
        key = keys_from(start, keys, addresses, batch)
        for_q += tl.sum(taint(load_rows(head_of(k, strides[1], batch, head), key, SIZE, PADDED)), 0)
    for start in range(0, queries, _ROWS):
        query = rows_from(start, queries)
        of_weights = taint(tl.load(log_totals + line * queries + query, query >= 0, 0.0))
        of_scores = tl.zeros((_ROWS,), tl.float32)
        if ADDED:  # Otherwise the mask's backward zeroes the gradients of the masked scores.
            of_scores = taint(tl.load(means + line * queries + query, query >= 0, 0.0))
        rows = load_rows(head_of(q, strides[0], batch, head), query, SIZE, PADDED)
        grads = load_rows(head_of(grad, strides[2], batch, head), query, SIZE, PADDED)
        for_k += tl.sum(taint(rows) + of_scores[:, None], 0)
        for_v += tl.sum(taint(grads) + of_weights[:, None], 0)
        taints = of_scores[:, None] + for_q[None, :]
        add_to_rows(head_of(grad_q, strides[3], batch, head), query, taints, SIZE, PADDED)
    for start in range(0, keys, _ROWS):
        key = rows_from(start, keys)
        add_to_rows(head_of(grad_k, strides[4], batch, head), key, for_k[None, :], SIZE, PADDED)
        add_to_rows(head_of(grad_v, strides[5], batch, head), key, for_v[None, :], SIZE, PADDED)


def spread_backward(
    matrices: tuple[Tensor, ...], others: tuple[Tensor | None, ...], how: Arithmetic
) -> None:
    """`matrices` and `others` are the kernel's tensors, in its order."""
    batch, heads, queries, size = matrices[0].shape
    launch(
        spread_backward_kernel,
        batch * heads,
        (*matrices, *others),
        (tiles.strides(*matrices), heads, queries, matrices[-1].shape[2]),
        (size, tiles.padded_size(matrices[0]), how.is_added),
    )
