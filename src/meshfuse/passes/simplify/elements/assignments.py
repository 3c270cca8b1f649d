"""Assignments that fill a new tensor become calls that return it, which a kernel can compute.

    out = empty_like(q); out[0] = a; out[1] = b   ->   stack([a, b])
    out = zeros(...); out[:, slots] = flux        ->   index_put(zeros(...), [None, slots], flux)

Near miss: a tensor that is read, or viewed, before its last assignment.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.editor import Editor
from meshfuse.graph.recognise.spellings import is_float, is_index
from meshfuse.graph.values import fixed_size, tensor
from meshfuse.passes.simplify.elements.calls import MAX_MATRIX_SIDE, shape_of

_NEW = [name for kind in ("empty", "zeros") for name in (kind, f"new_{kind}", f"{kind}_like")]


class _Assignment(NamedTuple):
    node: Node
    axis: int
    place: int | Node
    value: Node


def _is_plain(node: Node) -> bool:
    """Whether it is as the rule needs it: of floats, with fixed sizes and without a gradient."""
    if not is_float(node) or tensor(node).requires_grad:
        return False
    return all(fixed_size(size) is not None for size in tensor(node).shape)


def _as_assignment(node: Node, target: Node) -> _Assignment | None:
    """With one index, on one axis, and a value that needs no broadcast and no conversion."""
    _, key, value = node.args
    parts, shape = key if isinstance(key, tuple) else (key,), shape_of(target)
    picking = [at for at, part in enumerate(parts) if part not in (Ellipsis, slice(None))]
    if len(picking) != 1 or not isinstance(value, Node) or not _is_plain(value):
        return None
    index, axis = parts[at := picking[0]], at
    if Ellipsis in parts[:at]:
        axis += len(shape) - len(parts)
    picked: tuple[int, ...] = ()
    if type(index) is int:
        index %= shape[axis]
    elif isinstance(index, Node) and is_index(index, target) and tensor(index).ndim:
        picked = shape_of(index)
        if any(fixed_size(size) is None for size in tensor(index).shape):
            return None
    else:
        return None
    kinds = {(tensor(each).dtype, tensor(each).device) for each in (target, value)}
    fits = len(kinds) == 1 and shape_of(value) == (*shape[:axis], *picked, *shape[axis + 1 :])
    return _Assignment(node, axis, index, value) if fits else None


def _assignments(target: Node, editor: Editor) -> list[_Assignment]:
    """All that write to a new tensor, if they are on one axis and come before any reader."""
    users, effects = sorted(target.users), editor.effects
    writes = [n for n in users if n.target is operator.setitem and n.args[0] is target]
    if not writes or users[: len(writes)] != writes:
        return []
    found = [each for node in writes if (each := _as_assignment(node, target))]
    if len(found) < len(writes) or len({(each.axis, type(each.place)) for each in found}) > 1:
        return []
    is_steady = all(
        effects.same_mode(target, each.node)
        and each.value is not target
        and not effects.write_between(each.value, each.node, writes[-1])
        for each in found
    )
    return found if is_steady else []


def _stacked(target: Node, assignments: list[_Assignment], editor: Editor) -> Node | None:
    last, axis = assignments[-1].node, assignments[0].axis
    values = {each.place: each.value for each in assignments}
    if len(values) < shape_of(target)[axis]:
        return None
    stack = editor.emit(last, torch.stack, [values[at] for at in range(len(values))], axis)
    return stack if tensor(stack).is_contiguous() else editor.emit(last, "contiguous", stack)


def _scattered(target: Node, assignments: list[_Assignment], editor: Editor) -> Node | None:
    """Only if the kernel would compute a piece. To join pieces for it costs more than it saves."""
    chain = [(each, each.place) for each in assignments if isinstance(each.place, Node)]
    if 2 * max(tensor(index).numel() for _, index in chain) < shape_of(target)[chain[0][0].axis]:
        return None
    for (node, axis, _, value), index in chain:
        if (extra := tensor(index).ndim - 1) > 0:
            value = editor.emit(node, "flatten", value, axis, axis + extra)
            index = editor.emit(node, "flatten", index)
        key = [*[None] * axis, editor.emit_cast(node, index, torch.int64)]
        target = editor.emit(node, torch.ops.aten.index_put.default, target, key, value)
    return target


def replace_assignments(target: Node, editor: Editor) -> bool:
    """Returns whether `target` is a new tensor whose assignments are now one value."""
    if not call_named(target, *_NEW) or not _is_plain(target):
        return False
    is_large = max(shape_of(target), default=0) > MAX_MATRIX_SIDE
    if not is_large or not tensor(target).numel() or not tensor(target).is_contiguous():
        return False
    if not (assignments := _assignments(target, editor)):
        return False
    rewrite = _stacked if isinstance(assignments[0].place, int) else _scattered
    last = assignments[-1].node
    if (filled := rewrite(target, assignments, editor)) is None:
        return False
    target.replace_all_uses_with(filled, lambda user: user > last)
    for each in assignments:
        editor.effects.forget_write(each.node, target)
        editor.graph.erase_node(each.node)
    # The readers' views stay known as aliases, now of `filled` alone.
    filled.meta["example_value"], target.meta["example_value"] = tensor(target), tensor(filled)
    editor.erase_unused([target, *(each.value for each in assignments)])
    return True
