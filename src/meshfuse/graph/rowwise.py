"""Which calls keep the rows along an axis apart, and where each operand has those rows."""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.calls import Call, as_call
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.matmuls import as_matmul, as_permutation
from meshfuse.graph.values import elements, example, is_one, is_tensor, tensor

RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
EXPANSIONS = ("expand", "broadcast_to")
_ELEMENTWISE = frozenset(
    "to _to_copy float double half bfloat16 long int bool contiguous clone detach where maximum "
    "minimum rsub multiply divide subtract square absolute clip silu gelu relu softplus zeros_like "
    "ones_like full_like leaky_relu hardswish log_sigmoid floor_divide softsign tanhshrink".split()
)
# The position of the argument that names the axes.
_REDUCTIONS = dict.fromkeys("sum mean amax amin prod logsumexp all any var std".split(), 1)
_REDUCTIONS |= {"norm": 2, "linalg_norm": 2, "linalg_vector_norm": 2}
_ALONG_ONE_AXIS = ("softmax", "_softmax", "log_softmax", "cumsum", "cumprod", "narrow", "slice")
_ATOMS = frozenset([int, bool, str, type(None), torch.dtype])

# For each operand: the axis that has the result's rows, or None if every row reads all of it.
Axes = list[int | None]


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def frozen(value: Any, of_node: Callable[[Node], Hashable] = lambda node: node) -> Any:
    """A call's arguments as a key."""
    if isinstance(value, Node):
        return of_node(value)
    if type(value) in _ATOMS:
        return type(value), value  # 1 == True
    if isinstance(value, tuple | list):  # x[[0, 1]] is not x[0, 1]
        return isinstance(value, list), *[frozen(item, of_node) for item in value]
    if isinstance(value, dict):
        return "dict", *[(key, frozen(item, of_node)) for key, item in sorted(value.items())]
    if isinstance(value, slice):
        return "slice", frozen((value.start, value.stop, value.step), of_node)
    if isinstance(value, float | complex):
        return repr(value), type(value)  # 0.0 == -0.0
    return type(value), value if isinstance(value, Hashable) else id(value)


def unbound(node: Node) -> tuple[Node, int, int] | None:
    """If `node` is `x.unbind(axis)[index]`, return `x`, `axis` and `index`."""
    if (
        node.target is operator.getitem
        and (call := as_call(node.args[0]))
        and call.name == "unbind"
    ):
        axis, index = call.argument(1, "dim", default=0), node.args[1]
        if is_tensor(call.first) and isinstance(axis, int) and isinstance(index, int):
            return call.first, axis % tensor(call.first).ndim, index
    return None


def _only_changes_shape(call: Call) -> bool:
    return (call.name in RESHAPES or call.name in EXPANSIONS) and is_tensor(call.first)


def _blank(operand: Node) -> None:
    return None


def operation(call: Call) -> Hashable:
    """A key that is equal for calls which differ only in their operands and row counts."""
    node = call.node
    if selection := unbound(node):
        return "select", *selection[1:]
    if _only_changes_shape(call):  # the shapes say the rest
        return call.name in RESHAPES
    arguments = (*node.args, *node.kwargs.values())
    return node.target, tuple(node.kwargs), *[frozen(each, _blank) for each in arguments]


def operands_of(call: Call) -> list[Node]:
    if selection := unbound(call.node):
        return [selection[0]]
    if _only_changes_shape(call):
        return [call.first]
    node = call.node
    return _nodes_in((node.args, node.kwargs) if node.kwargs else node.args)


@functools.cache
def is_pointwise(name: str) -> bool:
    overloads = internals.overloads("aten", name)
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def _broadcast(operand: Node, from_end: int) -> int | None:
    if not is_tensor(operand) or tensor(operand).ndim < -from_end:
        return None
    return None if is_one(tensor(operand).shape[from_end]) else tensor(operand).ndim + from_end


def _same(a: Any, b: Any) -> bool:
    return internals.known_true(a == b)


def _reshaped(source: torch.Tensor, result: torch.Tensor, axis: int) -> int | None:
    outer = math.prod(result.shape[:axis])
    fitting = (
        at
        for at, size in enumerate(source.shape)
        if _same(size, result.shape[axis]) and _same(math.prod(source.shape[:at]), outer)
    )
    is_empty = elements(result.shape) == 0  # the rows are written as -1, which then has no value
    is_usual = source.dtype == result.dtype and not is_empty
    return next(fitting, None) if is_usual else None


def _indexed(source: Node, key: list[Any], axis: int) -> Axes | None:
    """`operand_axes` for `x[key]`, where the key holds at most one tensor of indices."""
    indices = _nodes_in(key)
    if len(indices) > 1 or not all(
        index in key and is_tensor(index) and tensor(index).dtype in (torch.int32, torch.int64)
        for index in indices
    ):
        return None
    named = sum(entry is not None and entry is not Ellipsis for entry in key)
    key = key if Ellipsis in key else [*key, Ellipsis]
    at = key.index(Ellipsis)
    key = key[:at] + [slice(None)] * (tensor(source).ndim - named) + key[at + 1 :]
    origins: list[Axes | None] = []  # of each axis of the result
    source_axis = 0
    for entry in key:
        if isinstance(entry, Node):
            origins += [[None, along] for along in range(tensor(entry).ndim)]
        elif entry == slice(None):
            origins.append([source_axis, *[None] * len(indices)])
        elif entry is None or isinstance(entry, slice):
            origins.append(None)
        elif type(entry) is not int:
            return None
        source_axis += entry is not None
    return origins[axis]


def _reduced(call: Call, axis: int) -> int | None:
    rank, axes = tensor(call.first).ndim, call.argument(_REDUCTIONS[call.name], "dim", "axis")
    axes = [axes] if type(axes) is int else axes
    if not isinstance(axes, list | tuple) or not axes or not all(type(a) is int for a in axes):
        return None
    kept = [at for at in range(rank) if at not in {a % rank for a in axes}]
    if tensor(call.node).ndim < rank:
        return kept[axis]
    return axis if axis in kept else None


def _of_first(call: Call, axis: int, effects: Effects) -> int | None:
    """`operand_axes` for a call in which only the first operand has the rows."""
    node, result = call.node, tensor(call.node)
    source, dim = tensor(call.first), call.argument(1, "dim")
    if permutation := as_permutation(node, effects):
        return permutation[1][axis]
    if call.name in RESHAPES:
        return _reshaped(source, result, axis)
    if call.name in EXPANSIONS:
        return _broadcast(call.first, axis - result.ndim)
    if call.name in _REDUCTIONS:
        return _reduced(call, axis)
    if call.name == "select" and type(dim) is int:
        return axis + (axis >= dim % source.ndim)
    if call.name in _ALONG_ONE_AXIS and type(dim) is int:
        return None if axis == dim % source.ndim else axis
    if call.name == "normalize" and type(dim := call.argument(2, "dim", default=1)) is int:
        return None if axis == dim % source.ndim else axis
    if call.name in ("layer_norm", "rms_norm"):
        shape = call.argument(1, "normalized_shape")
        return axis if isinstance(shape, list | tuple) and axis < result.ndim - len(shape) else None
    if call.name == "linear":
        bias = call.argument(2, "bias")
        is_usual = source.ndim == result.ndim and (bias is None or tensor(bias).ndim <= 1)
        return axis if is_usual and axis < result.ndim - 1 else None
    return None


def operand_axes(call: Call, operands: list[Node], axis: int, effects: Effects) -> Axes | None:
    """For each operand, the axis that holds the result's rows along `axis`, if it has one.

    Returns None unless each row of the result comes from that row of the operands alone. There must
    be more than one row, because a single row looks like a broadcast.
    """
    node, rank = call.node, tensor(call.node).ndim
    if any(isinstance(example(n), torch.Tensor) and not is_tensor(n) for n in operands):
        return None
    if selection := unbound(node):
        return [axis + (axis >= selection[1])]
    if is_pointwise(call.name):
        return [_broadcast(operand, axis - rank) for operand in operands]
    if (matmul := as_matmul(node, effects)) and list(matmul.operands) == operands:
        letter = matmul.result[axis]
        return [own.index(letter) if letter in own else None for own in matmul.letters]
    if call.name in ("stack", "cat", "concat", "concatenate"):
        dim = call.argument(1, "dim", "axis", default=0)
        if type(dim) is not int or axis == dim % rank:
            return None
        return [axis - (call.name == "stack" and axis > dim % rank)] * len(operands)
    if not operands or operands[0] is not call.first or not is_tensor(call.first):
        return None
    key = call.argument(1, "indices", "dim")
    if call.name == "getitem":
        return _indexed(call.first, list(key) if isinstance(key, tuple) else [key], axis)
    if call.name == "index":
        return _indexed(call.first, [slice(None) if k is None else k for k in key], axis)
    if call.name == "index_select" and type(key) is int and tensor(operands[-1]).ndim == 1:
        return [None, 0] if axis == key % rank else [axis, None]
    own = _of_first(call, axis, effects)
    return None if own is None else [own, *[None] * (len(operands) - 1)]
