"""Mask plans: for each tile of 64 queries, the list of the keys that any of them sees.

A plan is built on every call, once for all the layers that share the mask. The mask is first packed
into bits by plain PyTorch, which Inductor fuses with whatever computes the mask.

Queries are put into tiles in their own order, or sorted so that those with like keys meet,
whichever lists less. For points in no order that see 1% of each other, that is 46% and 4%.
Backward has a second plan, of the transposed mask.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.limits import MASK_TILE
from meshfuse.ops.registration import fused_operator, kernel_operator


class Lists(NamedTuple):
    """Each tensor starts with the mask's axes [batch, heads], which may have size one."""

    order: Tensor  # int32 [queries]: the queries, tile after tile
    counts: Tensor  # int32 [tiles]: how many keys each tile lists
    listed: Tensor  # int32 [tiles, keys]: those keys, and then -1 up to a multiple of 64
    bits: Tensor  # int64 [tiles, keys]: for 64 listed keys at a time, which ones each query sees


class MaskPlan(NamedTuple):
    words: Tensor  # int32 [batch, heads, queries, keys / 32]: the mask itself
    is_blind: Tensor  # bool [batch, heads, queries]: whether the query sees no key
    is_sparse: Tensor  # one bool on the CPU; if it is false, the lists are not filled
    addresses: Tensor | None  # int32 [batch * keys]: each key's row in a band's table, or -1
    by_query: Lists
    by_key: Lists | None

    @staticmethod
    def read(flat: Sequence[Tensor]) -> "MaskPlan":
        """From the list that `mask_plan` returns."""
        has_addresses = len(flat) % len(Lists._fields) == 0
        by_query, by_key = flat[3:7], flat[7 : len(flat) - has_addresses]
        addresses = flat[-1] if has_addresses else None
        transposed = Lists(*by_key) if by_key else None
        return MaskPlan(flat[0], flat[1], flat[2], addresses, Lists(*by_query), transposed)


def as_matrices(mask: Tensor) -> Tensor:
    """As [batch, heads, queries, keys], where an axis that only repeats has size one."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[
        tuple(slice(1 if internals.known_true(s == 0) else None) for s in mask.stride()[:2])
    ]


def _pack(mask: Tensor) -> Tensor:
    padded = F.pad(mask, (0, (mask.shape[3] + 31) // 32 * 32 - mask.shape[3]))
    bit = torch.arange(32, dtype=torch.int32, device=mask.device)
    return (padded.unflatten(3, (-1, 32)).int() << bit).sum(4, dtype=torch.int32).contiguous()


def _empty_lists(words: Tensor, queries: int, keys: int) -> Lists:
    leading = words.shape[:2]
    tiles, capacity = ((size + MASK_TILE - 1) // MASK_TILE for size in (queries, keys))
    return Lists(
        words.new_empty((*leading, queries)),
        words.new_empty((*leading, tiles)),
        words.new_empty((*leading, tiles, capacity * MASK_TILE)),
        words.new_empty((*leading, tiles, capacity * MASK_TILE), dtype=torch.int64),
    )


def _allocate(words: Tensor, keys: int, *_: Any) -> tuple[Tensor, ...]:
    is_blind = words.new_empty(words.shape[:3], dtype=torch.bool)
    is_sparse = torch.empty((), dtype=torch.bool, device="cpu")
    return is_blind, is_sparse, *_empty_lists(words, words.shape[2], keys)


def _order_queries(order: Tensor, words: Tensor, signatures: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `order` with the queries in their own order or sorted, whichever lists fewer keys.

    Returns the keys of each tile, and how many all tiles list.
    """
    from meshfuse.kernels.attention.plan import unite

    own = torch.arange(words.shape[1], dtype=torch.int32, device=words.device).repeat(len(words), 1)
    alike = signatures.argsort(stable=True).int()
    (own_unions, own_size), (unions, size) = unite(words, own), unite(words, alike)
    is_shorter = size < own_size
    torch.where(is_shorter, alike, own, out=order.view_as(own))
    return torch.where(is_shorter, unions, own_unions), torch.minimum(own_size, size)


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """A function that waits for `flag`, but not for the kernels that were launched after it."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    copy, copied = flag.to("cpu", non_blocking=True), torch.Event(flag.device)
    copied.record()

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read


def _dense(words: Tensor) -> Tensor:
    """With one axis of matrices, and without the padding that Inductor may have given its rows."""
    return words.contiguous().flatten(0, 1)


@kernel_operator(
    "(Tensor words, SymInt keys, Tensor? addresses, Tensor? is_wanted, float max_share)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    only_launches=False,
    waits=True,
)
def list_mask(
    outputs: tuple[Tensor, ...],
    words: Tensor,
    keys: int,
    addresses: Tensor | None,
    is_wanted: Tensor | None,
    max_share: float,
) -> None:
    """Give up if the tiles would list more than `max_share` of the keys.

    Only the host can choose between our kernels and PyTorch's, so it waits for that verdict. Most
    dense masks show by their number of pairs. The host then goes on while the GPU is still busy.
    """
    from meshfuse.kernels.attention.plan import list_keys, summarise

    is_blind, is_sparse, order, counts, listed, bits = outputs
    words, most = _dense(words), round(max_share * counts.numel() * keys)
    is_certain = is_wanted is None and max_share >= 1
    degrees, signatures = summarise(words)
    is_listed = degrees.sum() <= most * MASK_TILE
    if is_wanted is not None:
        is_listed &= is_wanted
    asks = not is_certain and not internals.is_capturing(words)
    may_be_sparse = _read_later(is_listed) if asks else lambda: False
    torch.eq(degrees.view_as(is_blind), 0, out=is_blind)
    unions, size = _order_queries(order, words, signatures)
    is_listed = is_listed & (size <= most)
    list_keys(words, order, unions, addresses, is_listed, keys, (counts, listed, bits))
    is_sparse.fill_(is_certain or (may_be_sparse() and bool(is_listed)))


@kernel_operator(
    "(Tensor words, SymInt keys, Tensor is_sparse) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda words, keys, _: tuple(_empty_lists(words, keys, words.shape[2])),
    only_launches=False,
    waits=True,
)
def list_transposed(
    outputs: tuple[Tensor, ...], words: Tensor, keys: int, is_sparse: Tensor
) -> None:
    """The lists by key. By now the host knows whether they are needed."""
    from meshfuse.kernels.attention.plan import list_keys, summarise, transpose

    if is_sparse:
        order, counts, listed, bits = outputs
        transposed, always = transpose(_dense(words), keys), words.new_ones((), dtype=torch.bool)
        unions, _ = _order_queries(order, transposed, summarise(transposed)[1])
        list_keys(transposed, order, unions, None, always, words.shape[2], (counts, listed, bits))


def _follow(step: list[Any], rows: Tensor) -> Tensor:
    """Do to the rows' numbers what a band does to a table's rows (see `graph.recognise.bands`)."""
    match step:
        case ["table"]:
            return rows
        case ["zeros_like", like]:
            return torch.full_like(_follow(like, rows), -1)
        case ["zeros", shape]:
            return rows.new_full(shape, -1)
        case ["cat", pieces, axis]:
            return torch.cat([_follow(piece, rows) for piece in pieces], axis)
        case ["slice", whole, slices]:
            return _follow(whole, rows)[tuple(slice(*each) for each in slices)]
        case ["pad", inner, widths]:
            return F.pad(_follow(inner, rows), widths, value=-1)
        case ["roll", inner, shift, axis]:
            return _follow(inner, rows).roll(shift, axis)
        case ["flatten", inner]:
            return _follow(inner, rows).flatten(0, -4)
    raise ValueError(f"{step} is no step of a band")


@fused_operator(
    "(Tensor mask, str? band, SymInt[] table, float max_share, bool with_backward) -> Tensor[]"
)
def mask_plan(
    mask: Tensor, band: str | None, table: list[int], max_share: float, with_backward: bool
) -> list[Tensor]:
    """The plan of [..., queries, keys], as `MaskPlan.read` takes it.

    A floating-point mask is added to the scores, and counts as sparse only if it is all 0 and -inf.
    With a `band`, keys are listed by their rows in a table whose leading sizes are `table`.
    """
    mask, addresses, is_binary = as_matrices(mask), None, None
    if mask.is_floating_point():
        mask, is_binary = ~mask.isneginf(), (mask.isneginf() | (mask == 0)).all()
    if band is not None:
        rows = torch.arange(math.prod(table), dtype=torch.int32, device=mask.device)
        addresses = _follow(json.loads(band), rows.view(*table[:-1], 1, table[-1], 1))
        mask = mask.expand(addresses.shape[0], -1, -1, -1)
        addresses = addresses.flatten().contiguous()  # Inductor may pad the rows of a matrix
    words = _pack(mask)
    is_blind, is_sparse, *lists = list_mask(words, mask.shape[3], addresses, is_binary, max_share)
    by_key = list_transposed(words, mask.shape[3], is_sparse) if with_backward else ()
    plan = [words, is_blind, is_sparse, *lists, *by_key]
    return plan if addresses is None else [*plan, addresses]
