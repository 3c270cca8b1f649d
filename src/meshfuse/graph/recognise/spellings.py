"""The table of spellings: with `norms`, all that knows how programs write each operation.

Each `as_...` function reads a node and returns what it means, or None. Nothing is edited, so
whatever no rule takes goes on in its original form. An in-place spelling is recognised only when
the write is private (see `effects`).
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse.graph.calls import Call, call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.effects import Effects, is_uninitialised
from meshfuse.graph.values import (
    Size,
    example,
    is_one,
    is_tensor,
    same_shape,
    same_size,
    storages,
    tensor,
)

_MAX_SHIFT = 1024  # so that a bias in half precision can hold it
_SUMS = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put")
_KINDS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
_NEUTRAL = {"max": -math.inf, "min": math.inf}
# Where each of these has its number among its arguments; None for zeros.
_FILLINGS: dict[str, int | None] = dict.fromkeys(("zeros", "new_zeros", "zeros_like", "zero"))
_FILLINGS |= {"full": 1, "new_full": 2, "full_like": 1, "fill": 1}
_BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "contiguous", "clone")
_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as", "_to_copy")
_SIDE_BY_SIDE = ("hstack", "column_stack")
_RESHAPES = ("view", "reshape", "unsqueeze", "getitem")


@dataclass(frozen=True)
class Linear:
    """x @ weight.T + bias, or with `transposed`, x @ weight + bias."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool


@dataclass(frozen=True)
class Gather:
    """table.index_select(dim, index). With `wrap`, negative entries count from the end."""

    node: Node
    table: Node
    index: Node
    dim: int
    wrap: bool


@dataclass(frozen=True)
class SegmentReduction:
    """The sum, mean, max or min of the rows of `values` that share an `index`, along `dim`."""

    node: Node
    values: Node
    index: Node  # all its axes but one have size one
    dim: int
    kind: str
    base: Node | None  # what a sum is added to; None for zeros
    wrap: bool
    initial: float = 0.0  # what a segment without rows gets
    includes_initial: bool = False  # whether the others count that as one more row

    @property
    def mean(self) -> bool:
        return self.kind == "mean"


def functional(node: Node, effects: Effects, *names: str) -> Call | None:
    call = call_named(node, *names)
    return call if call and is_tensor(node) and effects.is_removable(node) else None


def is_float(node: Any) -> bool:
    return is_tensor(node) and tensor(node).is_floating_point()


def is_index(node: Any, indexed: Node) -> bool:
    return (
        is_tensor(node)
        and tensor(node).dtype in (torch.int32, torch.int64)
        and tensor(node).device == tensor(indexed).device
    )


def _is_vector(node: Any, length: int) -> bool:
    return is_float(node) and same_shape(tensor(node).shape, [length])


def as_linear(node: Node, effects: Effects) -> Linear | None:
    call = functional(node, effects, "linear", "matmul", "mm", "addmm")
    if call is None or call.in_place:
        return None
    if call.name == "linear":
        x, weight, bias = call.first, call.argument(1, "weight"), call.argument(2, "bias")
    elif call.name == "addmm":
        bias, x, weight = call.first, call.argument(1, "mat1"), call.argument(2, "mat2")
    else:
        x, weight, bias = call.first, call.argument(1, "other", "mat2"), None
    scaled = node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("beta", 1) != 1
    if scaled or len(node.args) > 3 or not (is_float(x) and is_float(weight)):
        return None
    if tensor(x).ndim < 2 or tensor(weight).ndim != 2:
        return None
    if bias is not None and not _is_vector(bias, tensor(node).shape[-1]):
        return None
    return Linear(node, x, weight, bias, transposed=call.name != "linear")


def as_concatenation(node: Node, effects: Effects) -> tuple[list[Node], int] | None:
    """The pieces and the axis."""
    call = functional(node, effects, "cat", "concat", "concatenate", *_SIDE_BY_SIDE)
    if call is None or not isinstance(call.first, list | tuple):
        return None
    rank = tensor(node).ndim
    dim = 1 if call.name in _SIDE_BY_SIDE else call.argument(1, "dim", "axis", default=0)
    if not isinstance(dim, int) or not all(
        is_tensor(p) and tensor(p).ndim == rank for p in call.first
    ):
        return None
    return list(call.first), dim % rank


def as_add(node: Node, effects: Effects) -> tuple[Node, Node] | None:
    call = functional(node, effects, "add")
    if call is None or len(node.args) > 2 or node.kwargs.get("alpha", 1) != 1:
        return None
    left, right = call.first, call.argument(1, "other")
    return (left, right) if is_float(left) and is_float(right) else None


def as_shift(node: Node, effects: Effects) -> tuple[Node, float] | None:
    """A tensor, and the moderate number that is added to it."""
    call = functional(node, effects, "add", "sub")
    if call is None or len(node.args) > 2 or node.kwargs.get("alpha", 1) != 1:
        return None
    pair = call.first, call.argument(1, "other")
    for source, number in (pair, pair[::-1]) if call.name == "add" else [pair]:
        if is_float(source) and isinstance(number, int | float) and abs(number) <= _MAX_SHIFT:
            return source, number if call.name == "add" else -number
    return None


def as_activation(node: Node, effects: Effects) -> str | None:
    """The name, as in `ACTIVATIONS`, of the activation of `node`'s first argument."""
    call = functional(node, effects, "relu", "silu", "gelu")
    if call is None:
        return None
    is_tanh = call.name == "gelu" and call.argument(1, "approximate") == "tanh"
    return "gelu_tanh" if is_tanh else call.name


def uncast(node: Node, effects: Effects) -> Node | None:
    """What `node` converts from one floating-point dtype to another, on the same device."""
    call = functional(node, effects, *_CASTS)
    if call is None or not is_float(node) or not is_float(call.first):
        return None
    return call.first if tensor(call.first).device == tensor(node).device else None


def _only_index(key: Any, rank: int, everything: Any) -> tuple[Any, Any]:
    """The single index in an indexing key, where all other entries are full slices."""
    entries = list(key) if isinstance(key, tuple | list) else [key]
    chosen = [at for at, entry in enumerate(entries) if entry not in (everything, Ellipsis)]
    if len(chosen) != 1:
        return None, None
    [at] = chosen
    return entries[at], at + rank - len(entries) if Ellipsis in entries[:at] else at


def unbroadcast(index: Node, dim: int, reader: Node, effects: Effects) -> Node | None:
    """The vector that `index` repeats along every axis but `dim`, if it is built from one."""
    length, from_end = tensor(index).shape[dim], dim - tensor(index).ndim
    chain = [index]

    def is_line(node: Node) -> bool:
        return sum(not is_one(size) for size in tensor(node).shape) <= 1 and same_size(
            tensor(node).numel(), length
        )

    while not is_line(chain[-1]):
        call = functional(chain[-1], effects, *_BROADCASTS)
        if call is None or not is_tensor(call.first) or tensor(call.first).ndim < -from_end:
            return None
        if not same_size(tensor(call.first).shape[from_end], length):
            return None
        chain.append(call.first)
    views = (*_RESHAPES, *_BROADCASTS)  # for a single head, the broadcast repeats nothing
    while tensor(chain[-1]).ndim > 1 and (call := functional(chain[-1], effects, *views)):
        source = call.first
        if not is_tensor(source) or not is_line(source) or storages(source) != storages(call.node):
            break
        if tensor(source).dtype != tensor(index).dtype:
            break
        chain.append(source)
    is_copy = storages(chain[-1]) != storages(index)
    if is_copy and any(effects.write_between(link, chain[-1], reader) for link in chain):
        return None
    return chain[-1]


def as_lookup(node: Node, effects: Effects) -> tuple[Gather, bool] | None:
    """An embedding of a vector, and whether its backward, if any, is that of a gather too."""
    if (call := functional(node, effects, "embedding")) is None:
        return None
    if node.target is F.embedding:
        index, table, flags = call.first, call.argument(1, "weight"), (5, 6)
        is_padded = call.argument(2, "padding_idx") is not None
    else:
        table, index, flags = call.argument(0, "weight"), call.argument(1, "indices"), (3, 4)
        is_padded = call.argument(2, "padding_idx", default=-1) != -1
    if not is_float(table) or not is_index(index, table) or tensor(index).ndim != 1:
        return None
    is_special = is_padded or any(map(call.argument, flags, ("scale_grad_by_freq", "sparse")))
    return Gather(node, table, index, 0, False), not (is_special and tensor(node).requires_grad)


def as_gather(node: Node, effects: Effects, *, any_rank: bool = False) -> Gather | None:
    """With `any_rank`, also `table[index]` for an index of several axes."""
    if lookup := as_lookup(node, effects):
        return lookup[0] if lookup[1] else None
    call = functional(node, effects, "getitem", "index", "index_select", "gather")
    if call is None or not is_float(table := call.first) or (rank := tensor(table).ndim) == 0:
        return None
    if wrap := call.name in ("getitem", "index"):
        everything = slice(None) if call.name == "getitem" else None
        index, dim = _only_index(call.argument(1, "indices"), rank, everything)
    else:
        dim, index = call.argument(1, "dim"), call.argument(2, "index")
    if not isinstance(dim, int) or not is_index(index, table):
        return None
    dim %= rank
    if call.name == "gather":
        others = [(a, b) for a, b in zip(tensor(table).shape, tensor(node).shape, strict=True)]
        del others[dim]
        whole = all(same_size(a, b) for a, b in others) and not node.kwargs.get("sparse_grad")
        index = unbroadcast(index, dim, node, effects) if whole else None
    elif tensor(index).ndim != 1 and not (any_rank and tensor(index).ndim > 1):
        return None
    return None if index is None else Gather(node, table, index, dim, wrap)


def filling(node: Node, reader: Node, effects: Effects) -> float | None:
    """The number that a new tensor is filled with, if it still is when `reader` runs."""
    call = call_named(node, *_FILLINGS)
    if (
        call is None
        or node.kwargs.get("requires_grad")
        or effects.write_between(node, node, reader)
    ):
        return None
    if call.name in ("fill", "zero") and not (
        is_uninitialised(call.first) or call_named(call.first, *_FILLINGS)
    ):
        return None  # the old tensor may need a gradient, and then the result does too
    position = _FILLINGS[call.name]
    number = 0.0 if position is None else call.argument(position, "fill_value", "value")
    return float(number) if isinstance(number, int | float) else None


def _before_wrapping(index: Node, size: Size, reader: Node, effects: Effects) -> Node | None:
    """The `i` of `where(i < 0, i + size, i)`, by which negative entries count from the end."""
    if functional(index, effects, "where") is None or len(index.args) != 3:
        return None
    steps: Any = index.args
    test, shift = functional(steps[0], effects, "lt"), functional(steps[1], effects, "add")
    if not (test and shift and test.node.args == (source := steps[2], 0)) or shift.node.kwargs:
        return None
    by = shift.argument(1)
    by = example(by) if isinstance(by, Node) else by
    if shift.first is not source or not isinstance(by, Size) or not same_size(by, size):
        return None
    since = min(test.node, shift.node)
    is_written = any(effects.write_between(each, since, reader) for each in (index, *steps))
    return None if is_written or shift.in_place else source


def as_segment_reduction(node: Node, effects: Effects) -> SegmentReduction | None:
    """Raises `Decline` for a floating-point scatter that is not quite one."""
    call = call_named(node, *_SUMS)
    if call is None or not is_float(node) or not is_float(base := call.first):
        return None
    shape = tensor(node).shape
    if call.name == "index_put":
        if call.argument(3, "accumulate") is not True:
            return None
        index, dim = _only_index(call.argument(1, "indices"), len(shape), None)
        values = call.argument(2, "values")
    else:
        dim, index = call.argument(1, "dim"), call.argument(2, "index")
        values = call.argument(3, "source", "src")
    if not shape or not isinstance(dim, int) or not is_index(index, base) or not is_float(values):
        return None
    dim %= len(shape)
    if not effects.is_removable(node):
        raise Decline("it adds in place to a tensor that other code can see")

    reduction = call.argument(4, "reduce") if call.name.endswith("reduce") else "sum"
    if (kind := _KINDS.get(reduction)) is None:
        raise Decline(f"it reduces by {reduction!r}")
    initial, includes_base = (
        filling(base, node, effects),
        bool(node.kwargs.get("include_self", True)),
    )
    if not includes_base and is_uninitialised(base) and not effects.write_between(base, base, node):
        initial = _NEUTRAL.get(kind, 0.0)  # any number will do, and this one ties with no row
    if kind == "mean" and includes_base:
        raise Decline("its mean counts the initial row too (include_self=True)")
    if kind in ("max", "min"):
        if initial is None:
            raise Decline(f"it reduces by {reduction!r} into a tensor not known to be constant")
    elif not includes_base and initial != 0:
        raise Decline("segments without rows keep an initial value that is not known to be zero")
    if node.kwargs.get("alpha", 1) != 1 or tensor(values).dtype != tensor(node).dtype:
        raise Decline("it scales or converts the rows as it adds them")

    scatters = call.name.startswith("scatter")
    if tensor(index).ndim != (len(shape) if scatters else 1):
        raise Decline("its index has more than one axis")
    rows = [*shape[:dim], tensor(index).shape[dim if scatters else 0], *shape[dim + 1 :]]
    if not same_shape(tensor(values).shape, rows) or (
        scatters and not same_shape(tensor(index).shape, rows)
    ):
        raise Decline("it does not add whole rows")
    if scatters and (index := unbroadcast(index, dim, node, effects)) is None:
        raise Decline("its index is not visibly one vector repeated along the other axes")
    wrap = call.name == "index_put"
    if not wrap and (source := _before_wrapping(index, shape[dim], node, effects)):
        index, wrap = source, True
    if kind in ("max", "min"):
        assert initial is not None
        return SegmentReduction(node, values, index, dim, kind, None, wrap, initial, includes_base)
    return SegmentReduction(node, values, index, dim, kind, None if initial == 0 else base, wrap)


def as_segment_sum(node: Node, effects: Effects) -> SegmentReduction | None:
    """A sum or a mean. Raises `Decline` for any other floating-point scatter."""
    found = as_segment_reduction(node, effects)
    if found and found.kind in ("max", "min"):
        raise Decline(f"it reduces by 'a{found.kind}', not by sum or mean")
    return found
