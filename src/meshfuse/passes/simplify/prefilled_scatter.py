"""prefilled_scatter: a maximum or minimum into segments that another scatter has only filled.

    zeros.scatter_reduce(0, i, full(f), "amin").scatter_reduce(0, i, m, "amax")
        ->   zeros.scatter_reduce(0, i, m.clamp(min=min(0, f)), "amax", include_self=False)

ONNX has no `include_self=False`, so exporters write the first form. `messages` knows the second.
Near miss: rows that need a gradient. A row that ties with the tensor it is scattered into shares
its gradient with it, even without `include_self`, and that tensor differs between the forms.
"""

import torch
from torch.fx import Node

from meshfuse.graph.calls import Call
from meshfuse.graph.decisions import Decline
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import (
    as_segment_reduction,
    filling,
    functional,
    unbroadcast,
)
from meshfuse.graph.values import elements, is_tensor, same_shape, tensor
from meshfuse.passes.context import Context


def _as_extreme(node: Node, effects: Effects) -> Call | None:
    call = functional(node, effects, "scatter_reduce")
    if call is None or call.argument(4, "reduce") not in ("amax", "amin"):
        return None
    return call if node.kwargs.get("include_self", True) and not call.in_place else None


def _single_value(rows: Node, reader: Node, effects: Effects) -> float | Node | None:
    """The number, or the tensor of one element, that all of `rows` is."""
    if (number := filling(rows, reader, effects)) is not None:
        return number
    call = functional(rows, effects, "expand", "expand_as")
    is_one = call is not None and is_tensor(call.first) and elements(tensor(call.first).shape) == 1
    return call.first if call and is_one else None


def _is_same_index(inner: Call, outer: Call, dim: int, effects: Effects) -> bool:
    """Each scatter may expand the vector by a call of its own."""
    a, b = (call.argument(2, "index") for call in (inner, outer))
    if not is_tensor(b) or not same_shape(tensor(a).shape, tensor(b).shape):
        return False
    vector = unbroadcast(a, dim, outer.node, effects)
    if vector is None or effects.write_between(vector, inner.node, outer.node):
        return False
    return unbroadcast(b, dim, outer.node, effects) is vector


def merge_prefilled_scatter(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    call = _as_extreme(node, effects)
    if call is None or (inner := _as_extreme(call.first, effects)) is None:
        return None
    try:
        first = as_segment_reduction(inner.node, effects)
    except Decline:  # `segment_sum` reports the reason
        return None
    if first is None or (fill := _single_value(first.values, first.node, effects)) is None:
        return None
    start, dim, index = inner.first, inner.argument(1, "dim"), inner.argument(2, "index")
    rows, is_max = call.argument(3, "src"), call.argument(4, "reduce") == "amax"
    if call.argument(1, "dim") != dim or not is_tensor(rows):
        return None
    if not _is_same_index(inner, call, first.dim, effects):
        return None
    if not same_shape(tensor(rows).shape, tensor(first.values).shape):
        return None
    editor.check_movable(first.node, node, [first.node, *first.node.all_input_nodes])
    if tensor(node).requires_grad:
        raise Decline("a row that ties with the fill would get another share of the gradient")

    # The bound is what the first scatter leaves in a segment that has rows.
    choose, side = (max, "min") if first.kind == "max" else (min, "max")
    bound = fill if isinstance(fill, Node) else choose(fill, first.initial)
    if isinstance(bound, Node):
        number = editor.emit(node, "reshape", bound, [])
        bound = editor.emit(node, torch.clamp, number, **{side: first.initial})
    bounded = editor.emit(node, torch.clamp, rows, **{"min" if is_max else "max": bound})
    how = dim, index, bounded, call.argument(4, "reduce")
    merged = editor.emit(node, "scatter_reduce", start, *how, include_self=False, like=tensor(node))
    editor.replace((node, merged))
    return "merged a scatter with the one that filled its segments"
