"""The kernels that make a mask plan (see `ops.mask_plan`), and those that undo the packing.

A mask comes as `words`: int32 [matrices, queries, ceil(keys / 32)], with a bit for each pair.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch
from meshfuse.kernels.runtime.limits import MASK_TILE

_SUMMARY_QUERIES = 16
_WORDS = 128  # that a program takes of a row at a time
_SQUARES = 8  # so that a program reads and writes whole sectors of memory
_LIST_PARTS = 8  # a mask may have no more tiles than the GPU has multiprocessors
_BIAS_KEYS = 4096


@triton.jit
def population(word: tl.tensor) -> tl.tensor:
    """The number of set bits. The compiler knows this sum, and emits one instruction for it."""
    word = word.to(tl.uint32, bitcast=True)
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def earliest(word: tl.tensor, at: tl.tensor, MULTIPLIER: tl.constexpr) -> tl.tensor:
    """The rank, in 21 bits, of each row's first key, once a hash has shuffled the words."""
    shuffled = (((at + 1).to(tl.uint32) * MULTIPLIER) >> 16).to(tl.int32)
    rank = shuffled * 32 + population(~word & (word - 1))
    return tl.min(tl.where(word != 0, rank, (1 << 21) - 1), 1)


@triton.jit(do_not_specialize=["rows", "width"])
def summarise_kernel(
    words: tl.tensor,
    degrees: tl.tensor,
    signatures: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    degree = tl.zeros((ROWS,), tl.int32)
    first = tl.full((ROWS,), (1 << 21) - 1, tl.int32)
    second, third = first, first
    for start in range(0, width, WORDS):
        at = start + tl.arange(0, WORDS)[None, :]
        word = tl.load(words + row[:, None] * width + at, (row < rows)[:, None] & (at < width), 0)
        degree += tl.sum(population(word), 1)
        first = tl.minimum(first, earliest(word, at, 0x9E3779B1))
        second = tl.minimum(second, earliest(word, at, 0x85EBCA6B))
        third = tl.minimum(third, earliest(word, at, 0xC2B2AE35))
    signature = (first.to(tl.int64) << 42) | (second.to(tl.int64) << 21) | third
    tl.store(degrees + row, degree, row < rows)
    tl.store(signatures + row, signature, row < rows)


def summarise(words: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's number of keys, and its MinHash signature.

    Two queries have the same first key in a shuffled order about as often as they share keys. So
    sorting by three such keys puts like queries side by side, with no knowledge of the geometry.
    """
    degrees = words.new_empty(words.shape[:2])
    signatures = torch.empty_like(degrees, dtype=torch.int64)
    launch(
        summarise_kernel,
        ceil_div(degrees.numel(), _SUMMARY_QUERIES),
        (words, degrees, signatures),
        (degrees.numel(), words.shape[2]),
        (_SUMMARY_QUERIES, _WORDS),
    )
    return degrees, signatures


@triton.jit(do_not_specialize=["queries", "width"])
def unite_kernel(
    words: tl.tensor,
    order: tl.tensor,
    unions: tl.tensor,
    sizes: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    parts, tiles = tl.cdiv(width, WORDS), tl.cdiv(queries, TILE)
    tile = (tl.program_id(0) // parts).to(tl.int64)
    at = tl.program_id(0) % parts * WORDS + tl.arange(0, WORDS)
    first_row, first = tile // tiles * queries, tile % tiles * TILE
    union = tl.zeros((WORDS,), tl.int32)
    for slot in tl.range(first, tl.minimum(first + TILE, queries), loop_unroll_factor=8):
        query = tl.load(order + first_row + slot)
        union |= tl.load(words + (first_row + query) * width + at, at < width, 0)
    tl.store(unions + tile * width + at, union, at < width)
    tl.store(sizes + tl.program_id(0), tl.sum(population(union)))


def unite(words: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The words of the keys that any query of a tile sees, and how many those are in all tiles."""
    matrices, queries, width = words.shape
    unions = words.new_empty(matrices, ceil_div(queries, MASK_TILE), width)
    sizes = words.new_empty(*unions.shape[:2], ceil_div(width, _WORDS))
    tensors = words, order, unions, sizes
    launch(unite_kernel, sizes.numel(), tensors, (queries, width), (MASK_TILE, _WORDS))
    return unions, sizes.sum()


@triton.jit(do_not_specialize=["width", "keys"])
def list_kernel(
    unions: tl.tensor,
    is_wanted: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program lists the keys in one tile's union."""
    if tl.load(is_wanted) == 0:
        return
    tile = tl.program_id(0).to(tl.int64)
    listed += tile * tl.cdiv(keys, TILE) * TILE
    count = tl.zeros((), tl.int32)
    for start in range(0, keys, KEYS):
        candidate = start + tl.arange(0, KEYS)
        union = tl.load(unions + tile * width + candidate // 32, candidate < keys, 0)
        is_seen = (union >> (candidate % 32)) & 1
        tl.store(listed + count + tl.cumsum(is_seen) - 1, candidate, is_seen != 0)
        count += tl.sum(is_seen)
    tl.store(counts + tile, count)


@triton.jit(do_not_specialize=["queries", "width", "keys", "heads"])
def pairs_kernel(
    words: tl.tensor,
    order: tl.tensor,
    addresses: tl.tensor,
    is_wanted: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    bits: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Which of its tile's listed keys each query sees. PARTS programs share a tile's list."""
    if tl.load(is_wanted) == 0:
        return
    tile, tiles = (tl.program_id(0) // PARTS).to(tl.int64), tl.cdiv(queries, TILE)
    matrix, capacity = tile // tiles, tl.cdiv(keys, TILE) * TILE
    listed, bits, count = listed + tile * capacity, bits + tile * capacity, tl.load(counts + tile)
    lane = tl.arange(0, TILE)
    slot = tile % tiles * TILE + lane
    row = matrix * queries + tl.load(order + matrix * queries + slot, slot < queries, 0)
    for start in tl.range(tl.program_id(0) % PARTS * TILE, count, PARTS * TILE, num_stages=1):
        live = start + lane < count
        key = tl.load(listed + start + lane, live, 0)
        is_pair = (slot < queries)[:, None] & live[None, :]
        word = tl.load(words + row[:, None] * width + key[None, :] // 32, is_pair, 0)
        sees = ((word >> (key[None, :] % 32)) & 1).to(tl.int64)
        tl.store(bits + start + lane, tl.sum(sees << lane[None, :], 1))
        if addresses is not None:
            key = tl.load(addresses + matrix // heads * keys + key)
        tl.debug_barrier()  # all threads have read these entries before any is overwritten
        tl.store(listed + start + lane, tl.where(live, key, -1))


def list_keys(
    words: Tensor,
    order: Tensor,
    unions: Tensor,
    addresses: Tensor | None,
    is_wanted: Tensor,
    keys: int,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fill a plan's `counts`, `listed` and `bits`, if `is_wanted`."""
    counts, listed, _ = outputs
    tensors, sizes = (unions, is_wanted, counts, listed), (words.shape[2], keys)
    launch(list_kernel, counts.numel(), tensors, sizes, (MASK_TILE, 1024))
    launch(
        pairs_kernel,
        counts.numel() * _LIST_PARTS,
        (words, order, addresses, is_wanted, *outputs),
        (*words.shape[1:], keys, counts.shape[1]),
        (MASK_TILE, _LIST_PARTS),
    )


@triton.jit(do_not_specialize=["queries", "keys"])
def transpose_kernel(
    words: tl.tensor,
    transposed: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """A program takes SIDE by SIDE squares, each of 32 queries and 32 keys."""
    width, height = tl.cdiv(keys, 32), tl.cdiv(queries, 32)
    across, down = tl.cdiv(width, SIDE), tl.cdiv(height, SIDE)
    matrix = (tl.program_id(0) // (across * down)).to(tl.int64)
    column = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :, None]
    band = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)[None, None, :]
    bit = tl.arange(0, 32)[:, None, None]
    result = tl.zeros((32, SIDE, SIDE), tl.int32)
    for place in tl.range(32, loop_unroll_factor=8):
        query = band * 32 + place
        is_inside = (query < queries) & (column < width)
        word = tl.load(words + (matrix * queries + query) * width + column, is_inside, 0)
        result |= ((word >> bit) & 1) << place
    key = column * 32 + bit
    tl.store(
        transposed + (matrix * keys + key) * height + band, result, (key < keys) & (band < height)
    )


def transpose(words: Tensor, keys: int) -> Tensor:
    """The words of the transposed mask."""
    matrices, queries, width = words.shape
    transposed = words.new_empty(matrices, keys, height := ceil_div(queries, 32))
    programs = matrices * ceil_div(width, _SQUARES) * ceil_div(height, _SQUARES)
    launch(
        transpose_kernel, programs, (words, transposed), (queries, keys), (_SQUARES,), num_warps=2
    )
    return transposed


@triton.jit(do_not_specialize=["width"])
def bias_kernel(words: tl.tensor, bias: tl.tensor, width: tl.tensor, KEYS: tl.constexpr) -> None:
    word = tl.program_id(0).to(tl.int64) * (KEYS // 32) + tl.arange(0, KEYS // 32)[:, None]
    bit = tl.arange(0, 32)[None, :]
    is_seen = (tl.load(words + word, word < width) >> bit) & 1
    tl.store(bias + word * 32 + bit, tl.where(is_seen != 0, 0.0, float("-inf")), word < width)


def as_bias(words: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The mask as 0 and -inf, in rows that are aligned as PyTorch's kernels need them."""
    bias = words.new_empty((*words.shape[:-1], words.shape[-1] * 32), dtype=dtype)
    programs = ceil_div(bias.numel(), _BIAS_KEYS)
    launch(bias_kernel, programs, (words.contiguous(), bias), (words.numel(),), (_BIAS_KEYS,))
    return bias[..., :keys]
