"""Part of `split_linear`: cutting a split linear's result, or joining several, works on its terms.

    (p[s] + q[r]).chunk(2, -1)                ->   p1[s] + q1[r],  p2[s] + q2[r]
    stack([p1[s] + q1[r], p2[s] + q2[r]], 1)  ->   (cat(p1, p2)[s] + cat(q1, q2)[r]).unflatten(...)

Gated layers do the first, and PNA's towers the second. `messages` can then compute the linear as it
goes, where it would have read the result from memory. No value changes.
Near miss: a cut of a linear with a wide input on the edges, which each piece would read again.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.editor import Editor
from meshfuse.graph.recognise.spellings import as_concatenation, as_gather, functional
from meshfuse.graph.values import is_tensor, same_shape, tensor
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes import profit
from meshfuse.passes.checks import require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.slices import as_cut, pieces_of


def _is_split(node: Any, editor: Editor) -> bool:
    """Whether it is a split linear whose terms are gathers and matmuls."""
    if not is_tensor(node) or node.target is not sum_terms:
        return False
    return all(as_gather(rows, editor.effects) for rows in arguments_of(node)["gathered"])


def _check_movable(split: Node, anchor: Node, editor: Editor) -> None:
    read = [n for rows in arguments_of(split)["gathered"] for n in rows.all_input_nodes]
    editor.check_movable(split, anchor, [split, *split.all_input_nodes, *read])


def _gather_like(editor: Editor, anchor: Node, table: Node, rows: Node) -> Node:
    gather = as_gather(rows, editor.effects)
    assert gather is not None
    return editor.emit_gather(anchor, table, gather.dim, gather)


def _columns(piece: Node, whole: Node) -> tuple[int, int] | None:
    """The first column and the width of `piece`, if it is a block of columns of `whole`."""
    part, full = tensor(piece), tensor(whole)
    if not same_shape(part.shape[:-1], full.shape[:-1]):
        return None
    is_block = internals.size_hints(part.stride()) == internals.size_hints(full.stride())
    return (int(part.storage_offset()), int(part.shape[-1])) if is_block else None


def cut_terms(node: Node, context: Context) -> str | None:
    editor = context.editor
    if not _is_split(node, editor) or not node.users:
        return None
    terms, calls = arguments_of(node), [as_cut(user, editor) for user in node.users]
    depths = internals.size_hints([tensor(x).shape[-1] for x in terms["inputs"]])
    if not all(calls) or any(depth > profit.THIN_MAX_DEPTH for depth in depths):
        return None
    if not all(editor.effects.same_mode(node, user) for user in node.users):
        return None
    blocks = {piece: _columns(piece, node) for call in calls if call for piece in pieces_of(call)}
    if not all(blocks.values()):
        return None
    emit, replacements = partial(editor.emit, node), []
    for piece, block in blocks.items():
        assert block is not None
        gathered = [
            _gather_like(editor, node, emit("narrow", rows.args[0], -1, *block), rows)
            for rows in terms["gathered"]
        ]
        weights = [emit("narrow", weight, 0, *block) for weight in terms["weights"]]
        bias = terms["bias"] and emit("narrow", terms["bias"], 0, *block)
        part = emit(sum_terms, gathered, terms["inputs"], weights, bias, terms["dtype"])
        replacements.append((piece, part))
    for piece, part in replacements:
        piece.replace_all_uses_with(part)
        editor.erase_unused([piece, part])
    return None  # the split itself has been reported


def _side_by_side(node: Node, editor: Editor) -> list[Node]:
    """The tensors whose rows `node` joins: by `cat` on the last axis, or `stack` just before it."""
    if joined := as_concatenation(node, editor.effects):
        return joined[0] if joined[1] == tensor(node).ndim - 1 else []
    call = functional(node, editor.effects, "stack")
    if call is None or not isinstance(call.first, list | tuple):
        return []
    is_before_last = call.argument(1, "dim", default=0) in (-2, tensor(node).ndim - 2)
    return list(call.first) if is_before_last else []


def _are_alike(a: Node, b: Node, editor: Editor) -> bool:
    """Whether two split linears read the same edge inputs, and tables by the same indices."""

    def key(split: Node) -> Any:
        terms = arguments_of(split)
        gathers = filter(None, (as_gather(rows, editor.effects) for rows in terms["gathered"]))
        indices = [(gather.index, gather.dim, gather.wrap) for gather in gathers]
        return indices, terms["inputs"], terms["bias"] is None, terms["dtype"]

    tables = ([tensor(rows.args[0]) for rows in arguments_of(n)["gathered"]] for n in (a, b))
    pairs = zip(*tables, strict=True)
    return key(a) == key(b) and all(same_shape(p.shape[:-1], q.shape[:-1]) for p, q in pairs)


def join_terms(node: Node, context: Context) -> str | None:
    editor = context.editor
    splits = _side_by_side(node, editor)
    if len(splits) < 2 or not all(_is_split(n, editor) and len(n.users) == 1 for n in splits):
        return None
    if not all(_are_alike(splits[0], other, editor) for other in splits[1:]):
        return None
    require_regular(node)
    for split in splits:
        _check_movable(split, node, editor)
    emit, each = partial(editor.emit, node), [*map(arguments_of, splits)]

    def across(name: str) -> list[list[Node]]:
        return [list(column) for column in zip(*(terms[name] for terms in each), strict=True)]

    gathered = [
        _gather_like(editor, node, emit(torch.cat, [rows.args[0] for rows in alike], -1), alike[0])
        for alike in across("gathered")
    ]
    weights = [emit(torch.cat, alike) for alike in across("weights")]
    bias = each[0]["bias"] and emit(torch.cat, [terms["bias"] for terms in each])
    whole = emit(sum_terms, gathered, each[0]["inputs"], weights, bias, each[0]["dtype"])
    if tensor(whole).ndim < tensor(node).ndim:
        whole = emit("unflatten", whole, -1, [len(splits), -1])
    editor.replace((node, whole))
    return f"joined {len(splits)} split linears of the same edges"
