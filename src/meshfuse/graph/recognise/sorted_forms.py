"""The spellings that name segments by their offsets or lengths instead of by an index."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import functional, is_float, is_index
from meshfuse.graph.values import elements, is_tensor, same_shape, same_size, storages, tensor

_KINDS = {"sum": "sum", "mean": "mean", "max": "amax", "amax": "amax", "min": "amin"}
_KINDS |= {"amin": "amin"}
_INITIALS = {"sum": 0.0, "mean": math.nan, "amax": -math.inf, "amin": math.inf}


@dataclass(frozen=True)
class Segments:
    """Consecutive runs of rows, as one call names them."""

    bounds: Node
    form: Literal["offsets", "lengths"]
    covers: bool  # whether eager refuses segments that leave a row out
    waits: bool = False  # whether it checks that on the host


@dataclass(frozen=True)
class Repeat:
    """Each row of `table` along `dim`, once for each row of its segment."""

    node: Node
    segments: Segments
    table: Node
    dim: int


@dataclass(frozen=True)
class SortedReduction:
    node: Node
    segments: Segments
    values: Node
    kind: str  # as `scatter_reduce` names it
    initial: float  # what a segment without rows gets; a mean's other segments do not count it


@dataclass(frozen=True)
class Bags:
    """The sum or mean of `table[entries] * weights` over each bag."""

    node: Node
    table: Node
    entries: Node
    starts: Node | None  # None if each row of `entries` is a bag
    includes_end: bool  # whether `starts` has one more entry than there are bags
    weights: Node | None
    kind: str


@dataclass(frozen=True)
class GroupSum:
    """The sum of each `size` adjacent rows of `values`: `reshape(..., size, width).sum(-2)`."""

    node: Node
    values: Node
    size: int


def _is_vector_of_bounds(node: Any, near: Node) -> bool:
    return is_index(node, near) and tensor(node).ndim == 1


def as_repeat(node: Node, effects: Effects) -> Repeat | None:
    """Without `output_size` the result's size depends on the data, so the call is not pure."""
    call = functional(node, effects, "repeat_interleave")
    if call is None or not is_float(table := call.first) or not tensor(table).ndim:
        return None
    lengths, dim = call.argument(1, "repeats"), call.argument(2, "dim")
    dim = 0 if dim is None and tensor(table).ndim == 1 else dim
    if not isinstance(dim, int) or not _is_vector_of_bounds(lengths, table):
        return None
    if not same_size(tensor(lengths).shape[0], tensor(table).shape[dim]):
        return None  # one length for all rows
    return Repeat(node, Segments(lengths, "lengths", True), table, dim % tensor(table).ndim)


def as_sorted_reduction(node: Node, effects: Effects) -> SortedReduction | None:
    """Raises `Decline` for a `segment_reduce` that no scatter equals."""
    if (call := functional(node, effects, "segment_reduce")) is None:
        return None
    values, reduction = call.argument(0, "data"), call.argument(1, "reduce")
    offsets, lengths, initial = map(node.kwargs.get, ("offsets", "lengths", "initial"))
    bounds: Any = offsets or lengths
    if not is_float(values):
        return None
    if not _is_vector_of_bounds(bounds, values) or node.kwargs.get("axis", 0) != 0:
        raise Decline("its segments are not one vector along the first axis")
    if (kind := _KINDS.get(reduction)) is None:
        raise Decline(f"it reduces by {reduction!r}")
    if kind in ("amax", "amin") and tensor(node).requires_grad:
        # It divides a positive gradient among the ties, but gives each all of a negative one.
        raise Decline("its gradient at ties is not that of scatter_reduce")
    if not isinstance(initial, int | float | None) or (kind == "mean" and initial):
        raise Decline("its initial value is not a constant, or is added to a mean")
    is_checked = offsets is None and not node.kwargs.get("unsafe")
    segments = Segments(bounds, "offsets" if offsets else "lengths", is_checked, is_checked)
    start = _INITIALS[kind] if initial is None else float(initial)
    return SortedReduction(node, segments, values, kind, start)


def as_bags(node: Node, effects: Effects) -> Bags | None:
    """Raises `Decline` for an `embedding_bag` that is more than a gather and a sum or mean."""
    if (call := functional(node, effects, "embedding_bag")) is None:
        return None
    entries, table = call.first, call.argument(1, "weight")
    starts, weights = call.argument(2, "offsets"), call.argument(8, "per_sample_weights")
    if not is_float(table) or not is_index(entries, table):
        return None
    if starts is not None and not _is_vector_of_bounds(starts, table):
        return None
    if (kind := call.argument(6, "mode", default="mean")) == "max":
        raise Decline("its maximum treats ties and NaN unlike scatter_reduce's")
    if call.argument(10, "padding_idx") is not None:
        raise Decline("it leaves out the entries that equal padding_idx")
    is_special = call.argument(5, "scale_grad_by_freq") or call.argument(7, "sparse")
    if is_special and tensor(table).requires_grad and tensor(node).requires_grad:
        raise Decline("its gradient is sparse, or scaled by frequency")
    if weights and not (is_tensor(weights) and tensor(weights).dtype == tensor(table).dtype):
        raise Decline("its weights are not of the table's dtype")
    includes_end = starts is not None and bool(call.argument(9, "include_last_offset"))
    return Bags(node, table, entries, starts, includes_end, weights, kind)


def as_group_sum(node: Node, effects: Effects) -> GroupSum | None:
    call = functional(node, effects, "sum")
    split = functional(call.first, effects, "reshape", "view", "unflatten") if call else None
    if call is None or split is None or not is_float(split.first) or len(split.node.users) > 1:
        return None
    rows, groups, sums = (tensor(each).shape for each in (split.first, split.node, node))
    if call.argument(1, "dim", "axis") not in (-2, len(groups) - 2) or len(sums) != len(rows):
        return None
    is_by_rows = len(groups) == len(rows) + 1 and same_size(rows[-1], groups[-1])
    if len(rows) < 2 or not is_by_rows or not same_shape(rows[:-2], groups[:-3]):
        return None
    # The example's size may be a formula even where the program has a number.
    size, written = elements(groups[-2:-1]), internals.tree_leaves(split.node.args[1:])
    return GroupSum(node, split.first, int(groups[-2])) if size and size in written else None


def lists_all_rows(entries: Node, table: Node, effects: Effects) -> bool:
    """Whether `entries` is `arange(len(table))`."""
    call = functional(entries, effects, "arange")
    is_plain = call and len(entries.args) == 1 and not entries.kwargs.keys() & {"end", "step"}
    is_kept = is_plain and not effects.is_overwritten(entries)
    return bool(is_kept) and same_size(tensor(entries).shape[0], tensor(table).shape[0])


def unviewed(vector: Node, effects: Effects) -> Node:
    """The vector that `vector` is a view of as a whole, as in `ptr.view(-1)`."""
    call = functional(vector, effects, "view", "reshape", "flatten")
    if call is None or not is_tensor(call.first) or storages(call.first) != storages(vector):
        return vector
    is_same = tensor(call.first).ndim == 1 and tensor(call.first).dtype == tensor(vector).dtype
    return unviewed(call.first, effects) if is_same else vector


def _sliced(node: Any, key: slice, effects: Effects) -> Node | None:
    call = functional(node, effects, "getitem")
    is_match = call and call.argument(1) in (key, (key,)) and is_tensor(call.first)
    return unviewed(call.first, effects) if call and is_match else None


def offsets_behind(lengths: Node, effects: Effects) -> Node | None:
    """`offsets`, if `lengths` is `offsets[1:] - offsets[:-1]` or `offsets.diff()`."""
    call = functional(lengths, effects, "sub", "diff")
    if call is None or call.in_place or lengths.kwargs:
        return None
    if call.name == "diff":
        return unviewed(call.first, effects) if len(lengths.args) == 1 else None
    ends = _sliced(call.first, slice(1, None), effects)
    starts = _sliced(call.argument(1), slice(None, -1), effects)
    return ends if ends is starts and len(lengths.args) == 2 else None
