"""Part of `split_linear`: a slice of the features moves ahead of the gather or `cat` that it cuts.

    qkv[s].chunk(3, -1)               ->   q[s], k[s], v[s]      where q, k, v = qkv.chunk(3, -1)
    cat([x[s], x[r]], -1)[:, tower]   ->   cat([x[:, tower][s], x[:, tower][r]], -1)

Linears and messages then read gathers again, which is what their rules look for. No value changes.
Near miss: a slice that the caller gets, whose strides and shared memory have to stay.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.calls import Call, as_call
from meshfuse.graph.editor import Editor
from meshfuse.graph.recognise.spellings import Gather, as_concatenation, as_gather
from meshfuse.graph.rowwise import operand_axes
from meshfuse.graph.values import is_tensor, storages, tensor
from meshfuse.passes.context import Context

_SLICES = ("getitem", "select", "narrow", "slice")
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unbind")


def _pieces(call: Call) -> list[Node]:
    """The views that the call makes."""
    return list(call.node.users) if call.name in _SPLITS else [call.node]


def _moved_axis(call: Call, axis: int, editor: Editor) -> int | None:
    """Where the views have `axis` of their source, if the call leaves that axis whole."""
    rank = tensor(call.first).ndim
    if call.name in _SPLITS:
        cut = call.argument(1 if call.name == "unbind" else 2, "dim", default=0)
        if not isinstance(cut, int) or cut % rank == axis:
            return None
        return axis - (call.name == "unbind" and cut % rank < axis)
    places = range(tensor(call.node).ndim)
    fitting = (
        at for at in places if operand_axes(call, [call.first], at, editor.effects) == [axis]
    )
    return next(fitting, None)


def _as_cut(node: Node, editor: Editor) -> Call | None:
    """A call that only makes views of its one tensor, which nothing writes to or hands out."""
    call, effects = as_call(node), editor.effects
    if call is None or call.name not in (*_SLICES, *_SPLITS) or not is_tensor(call.first):
        return None
    others = node.all_input_nodes[1:]
    if not effects.is_removable(node) or any(is_tensor(each) for each in others):
        return None
    is_view = all(
        is_tensor(piece) and storages(piece) == storages(call.first) for piece in _pieces(call)
    )
    is_item = call.name in _SLICES or all(u.target is operator.getitem for u in node.users)
    is_private = not effects.escapes(call.first) and not effects.is_overwritten(call.first)
    return call if is_view and is_item and is_private else None


def _cut(editor: Editor, call: Call, source: Node) -> list[Node]:
    """The same views of another tensor."""
    node = call.node
    again = editor.emit(node, node.target, source, *node.args[1:], **node.kwargs)
    if call.name in _SLICES:
        return [again]
    return [editor.emit(node, operator.getitem, again, piece.args[1]) for piece in _pieces(call)]


def _past_gather(editor: Editor, call: Call, gather: Gather) -> list[Node] | None:
    if (axis := _moved_axis(call, gather.dim, editor)) is None:
        return None
    editor.check_movable(gather.node, call.node, [gather.table, gather.index])
    tables = _cut(editor, call, gather.table)
    return [editor.emit_gather(call.node, table, axis, gather) for table in tables]


def _past_cat(editor: Editor, call: Call, parts: list[Node], along: int) -> list[Node] | None:
    if (axis := _moved_axis(call, along, editor)) is None:
        return None
    editor.check_movable(call.first, call.node, parts)
    columns: list[list[Any]] = [_cut(editor, call, part) for part in parts]
    return [
        editor.emit(call.node, torch.cat, list(row), axis) for row in zip(*columns, strict=True)
    ]


def _move(node: Node, editor: Editor) -> bool:
    if (call := _as_cut(node, editor)) is None:
        return False
    source, effects, new = call.first, editor.effects, None
    if not all(_as_cut(user, editor) for user in source.users):
        return False  # the whole tensor is made anyway
    if (gather := as_gather(source, effects)) and gather.dim < tensor(source).ndim - 1:
        new = _past_gather(editor, call, gather)
    elif (joined := as_concatenation(source, effects)) and any(
        as_gather(p, effects) for p in joined[0]
    ):
        new = _past_cat(editor, call, *joined)
    if new is None:
        return False
    made = [n for each in new if each.target is torch.cat for n in each.all_input_nodes]
    for old, replacement in zip(_pieces(call), new, strict=True):
        old.replace_all_uses_with(replacement)
        editor.erase_unused([old])
    for each in made:
        _move(each.all_input_nodes[0] if call.name in _SPLITS else each, editor)
    return True


def move_slices(node: Node, context: Context) -> str | None:
    _move(node, context.editor)
    return None  # what it makes possible is reported by the rule that does it
