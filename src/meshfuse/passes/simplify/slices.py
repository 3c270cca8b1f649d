"""Part of `split_linear`: a slice moves ahead of the gather or `cat` that it cuts.

    qkv[s].chunk(3, -1)               ->   q[s], k[s], v[s]      where q, k, v = qkv.chunk(3, -1)
    cat([x[s], x[r]], -1)[:, tower]   ->   cat([x[:, tower][s], x[:, tower][r]], -1)
    x[edges].unbind()                 ->   x[edges[0]], x[edges[1]]

Linears and messages then read gathers again, which is what their rules look for. No value changes.
Near miss: a slice that the caller gets, whose strides and shared memory have to stay.
"""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.calls import Call, as_call
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.recognise.spellings import Gather, as_concatenation, as_gather, functional
from meshfuse.graph.rowwise import operand_axes
from meshfuse.graph.values import is_one, is_tensor, is_view, same_shape, storages, tensor
from meshfuse.passes.context import Context

_SLICES = ("getitem", "select", "narrow", "slice")
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unbind")


def pieces_of(call: Call) -> list[Node]:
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


def as_cut(node: Node, editor: Editor) -> Call | None:
    """A call that only makes views of its one tensor, which nothing writes to or hands out."""
    call, effects = as_call(node), editor.effects
    if call is None or call.name not in (*_SLICES, *_SPLITS) or not is_tensor(call.first):
        return None
    others = node.all_input_nodes[1:]
    if not effects.is_removable(node) or any(is_tensor(each) for each in others):
        return None
    are_views = all(
        is_tensor(piece) and storages(piece) == storages(call.first) for piece in pieces_of(call)
    )
    is_item = call.name in _SLICES or all(u.target is operator.getitem for u in node.users)
    is_private = not effects.escapes(call.first) and not effects.is_overwritten(call.first)
    return call if are_views and is_item and is_private else None


def _cut(editor: Editor, call: Call, source: Node) -> list[Node]:
    """The same views of another tensor."""
    node = call.node
    again = editor.emit(node, node.target, source, *node.args[1:], **node.kwargs)
    if call.name in _SLICES:
        return [again]
    return [editor.emit(node, operator.getitem, again, piece.args[1]) for piece in pieces_of(call)]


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
    columns = [[_unrepeated(editor, view, call.node) for view in views] for views in columns]
    return [
        editor.emit(call.node, torch.cat, list(row), axis) for row in zip(*columns, strict=True)
    ]


def _unrepeated(editor: Editor, view: Node, reader: Node) -> Node:
    """`x.repeat(1, n, 1)[:, k]` is `x[:, 0]` for each k, so all towers are seen to share it."""
    effects = editor.effects
    repeat = functional(view.all_input_nodes[0], effects, "repeat")
    if repeat is None or not is_tensor(source := repeat.first):
        return view
    given, repeated, rank = tensor(source).shape, tensor(repeat.node).shape, tensor(source).ndim
    call = as_call(view)
    if call is None or not rank == len(repeated) == tensor(view).ndim + 1:
        return view
    cut = [axis for axis in range(rank) if _moved_axis(call, axis, editor) is None]
    if len(cut) != 1 or not is_one(given[axis := cut[0]]):
        return view
    is_same = same_shape([*given[:axis], *given[axis + 1 :]], tensor(view).shape)
    is_written = any(effects.write_between(n, repeat.node, reader) for n in (source, repeat.node))
    if not is_same or is_written or not effects.same_mode(repeat.node, reader):
        return view
    first = editor.emit(reader, "select", source, axis, 0)
    editor.erase_unused([view])
    return first


def _one_node_for(index: Node, editor: Editor) -> Node:
    """Merge the views that equal `index`, such as `edges[1]`, since the rules compare nodes."""

    def is_equal(node: Node) -> bool:
        if not is_tensor(node) or tensor(node).dtype != tensor(index).dtype:
            return False
        places = ([t.storage_offset(), *t.stride(), *t.shape] for t in map(tensor, (node, index)))
        return same_shape(*places)

    def shares_memory(node: Node) -> bool:
        return storages(node) == storages(index) and editor.effects.is_removable(node)

    owner = index
    while shares_memory(owner) and is_view(owner):
        owner = owner.all_input_nodes[0]
    views = closure(owner.users, lambda node: node.users, shares_memory)
    first, *others = filter(is_equal, views)
    for other in others:
        other.replace_all_uses_with(first, lambda user: user.op != "output")
        editor.erase_unused([other])
    return first


def _past_index(editor: Editor, call: Call) -> list[Node] | None:
    """A cut across the edges, of rows that were gathered for both ends of each edge at once."""
    source, emit = call.first, partial(editor.emit, call.node)
    gather = as_gather(source, editor.effects, any_rank=True)
    if gather is None or len(extra := tensor(gather.table).shape[gather.dim + 1 :]) == 0:
        return None
    rank, dim, index = tensor(gather.table).ndim, gather.dim, gather.index
    more = tensor(source).ndim - rank
    kept = {axis + more * (axis > dim): axis for axis in range(rank) if axis != dim}
    if any(tensor(piece).ndim != rank for piece in pieces_of(call)):
        return None
    if any(_moved_axis(call, before, editor) != after for before, after in kept.items()):
        return None
    editor.check_movable(source, call.node, [gather.table, index])
    # With axes of size one where the rows have others, the index takes the same cut.
    index = index if more or tensor(index).ndim == 1 else emit("flatten", index)
    spread = emit(operator.getitem, index, (*[None] * dim, ..., *[None] * len(extra)))
    line = (*[0] * dim, slice(None), *[0] * len(extra))
    parts = [emit(operator.getitem, part, line) for part in _cut(editor, call, spread)]
    gathers = []
    for part in parts:
        own = replace(gather, index=_one_node_for(part, editor))
        gathers.append(editor.emit_gather(call.node, gather.table, dim, own))
    return gathers


def _move(node: Node, editor: Editor) -> bool:
    if (call := as_cut(node, editor)) is None:
        return False
    source, effects, new = call.first, editor.effects, None
    if not all(as_cut(user, editor) for user in source.users):
        return False  # the whole tensor is made anyway
    if (gather := as_gather(source, effects)) and gather.dim < tensor(source).ndim - 1:
        new = _past_gather(editor, call, gather)
    elif (joined := as_concatenation(source, effects)) and any(
        as_gather(p, effects) for p in joined[0]
    ):
        new = _past_cat(editor, call, *joined)
    if (new := new or _past_index(editor, call)) is None:
        return False
    parts = source.all_input_nodes if as_concatenation(source, effects) else []
    for old, replacement in zip(pieces_of(call), new, strict=True):
        old.replace_all_uses_with(replacement)
        editor.erase_unused([old])
    for cut in [user for part in parts for user in part.users]:  # free to move once the cat is gone
        _move(cut, editor)
    return True


def move_slices(node: Node, context: Context) -> str | None:
    _move(node, context.editor)
    return None  # what it makes possible is reported by the rule that does it
