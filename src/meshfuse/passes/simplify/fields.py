"""fields: values that are stacked on a short axis stay apart until they are written.

    g(stack([a, b, c]), y)   ->   stack([g(a, y[0]), g(b, y[1]), g(c, y[2])]),  for pointwise g

Inductor gives each element of a stack to a thread of its own, which computes what the fields share,
such as a pressure, once for each. Apart, one thread computes all the fields of a point.
Near miss: fields that share no work, where Inductor's way is as good.
"""

from collections import Counter
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import functional, is_float
from meshfuse.graph.rowwise import is_pointwise
from meshfuse.graph.values import (
    example,
    is_one,
    is_row_major,
    is_tensor,
    same_shape,
    tensor,
)
from meshfuse.ops.concat_split import stack_fields
from meshfuse.passes import profit
from meshfuse.passes.checks import require_known_sizes, require_regular
from meshfuse.passes.context import Context

MAX_FIELDS = 16
_LOOK_BACK = 4


def _is_pointwise(node: Node, effects: Effects) -> bool:
    call = as_call(node)
    is_pure = call is not None and not call.in_place and effects.is_removable(node)
    return bool(call and is_pure and is_tensor(node) and is_pointwise(call.name))


def _as_stack(node: Node, effects: Effects) -> tuple[list[Node], int] | None:
    """The fields, and the axis counted from the end."""
    call = functional(node, effects, "stack")
    if call is None or not is_float(node) or not isinstance(call.first, list | tuple):
        return None
    value, axis = tensor(node), call.argument(1, "dim", default=0)
    is_uniform = all(is_tensor(f) and tensor(f).dtype == value.dtype for f in call.first)
    if not (is_uniform and isinstance(axis, int) and 2 <= len(call.first) <= MAX_FIELDS):
        return None
    return list(call.first), axis % value.ndim - value.ndim


def _share_work(fields: list[Node], effects: Effects) -> bool:
    readers: Counter[Node] = Counter()
    for field in set(fields):
        behind = edge = {field}
        for _ in range(_LOOK_BACK):
            edge = {
                n for near in edge if _is_pointwise(near, effects) for n in near.all_input_nodes
            }
            behind = behind | edge
        readers.update(behind)
    return any(count > 1 and _is_pointwise(node, effects) for node, count in readers.items())


def _parts(operand: Node, reader: Node, axis: int, count: int, editor: Editor) -> list[Node]:
    """What each field of `reader` takes of `operand`."""
    if not is_tensor(operand) or tensor(operand).ndim < -axis:
        return [operand] * count
    stack = _as_stack(operand, editor.effects)
    is_aligned = stack and stack[1] == axis and editor.effects.same_mode(operand, reader)
    if stack and is_aligned and editor.effects.never_written(operand, *stack[0]):
        return stack[0]
    parts = editor.emit_items(reader, editor.emit(reader, "unbind", operand, axis))
    return parts * count if is_one(tensor(operand).shape[axis]) else parts


def _distribute(reader: Node, axis: int, count: int, editor: Editor) -> Node:
    parts = {n: _parts(n, reader, axis, count, editor) for n in reader.all_input_nodes}
    shape = list(tensor(reader).shape)
    del shape[axis]
    fields = []
    for at in range(count):
        own = {operand: each[at] for operand, each in parts.items()}
        arguments: Any = map_arg((reader.args, reader.kwargs), own.__getitem__)
        like = internals.example_like(tensor(reader), shape)
        fields.append(editor.emit(reader, reader.target, *arguments[0], like=like))
        fields[-1].kwargs = arguments[1]
    stack = editor.emit(reader, torch.stack, fields, axis, like=tensor(reader))
    editor.replace((reader, stack))
    return stack


def _takes_fields(reader: Node, stack: Node, effects: Effects) -> bool:
    """Whether `reader` can be applied to each field of `stack` alone.

    Its tensors must have one dtype, because type promotion can change when a tensor loses its last
    axis.
    """
    tensors = [n for n in reader.all_input_nodes if isinstance(example(n), torch.Tensor)]
    return (
        _is_pointwise(reader, effects)
        and not call_named(reader, "to")  # whose tensor argument is no operand
        and effects.same_mode(stack, reader)
        and all(is_tensor(n) and tensor(n).dtype == tensor(reader).dtype for n in tensors)
        and same_shape(tensor(reader).shape, tensor(stack).shape)
        and is_row_major(tensor(reader))
        and effects.never_written(reader, stack)
    )


def keep_fields(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    stack = _as_stack(node, effects)
    if stack is None or stack[1] == -1 or not _share_work(stack[0], effects):
        return None  # on the last axis, each field's stores would be strided
    fields, axis = stack
    if not effects.never_written(*fields):
        return None
    require_known_sizes(node)
    require_regular(node)
    context.require_gain(not tensor(node).requires_grad, "its backward would be slower")
    context.require_large(node, profit.FIELDS_MIN_BYTES)
    count = len(fields)
    while (reader := sole_user(node)) and _takes_fields(reader, node, effects):
        node = _distribute(reader, axis, count, editor)
    arguments = node.args[0] if node.args else fields, axis + tensor(node).ndim
    editor.replace((node, editor.emit(node, stack_fields, *arguments, like=tensor(node))))
    return f"kept {count} fields apart"
