"""split_linear: project each node once and then gather, instead of projecting once per edge.

    linear(cat(e, x[s], x[r]), W, b)   ->   e We^T + b + (x Ws^T)[s] + (x Wr^T)[r]

W's columns are cut as the concatenation is, in any order, and `linear(x[s])` is the case of one
piece. Each term is rounded on its own, which shows where large terms cancel.
Near miss: a table with more rows than are gathered from it.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.spellings import Gather, Linear, as_concatenation, as_gather, as_linear
from meshfuse.graph.values import elements, tensor
from meshfuse.ops.projection import project
from meshfuse.rules.context import MIN_BYTES_WITH_PLAN, Context, require_regular

# The gather moves rows of the output's width instead of the table's, so thin tables stay.
MAX_WIDENING = 4
MIN_CPU_MULTIPLIES = 1 << 21


@dataclass(frozen=True)
class _Term:
    pieces: list[Node]
    gather: Gather | None  # set if the one piece is projected before it is gathered


def _saved_multiplies(gather: Gather, outputs: int) -> int:
    """What projecting the table saves over projecting the gathered rows; 0 if it would not pay."""
    table = tensor(gather.table).shape
    before, after, width = (
        elements(tensor(gather.node).shape),
        elements(table),
        elements(table[-1:]),
    )
    if before is None or after is None or (width or 0) * MAX_WIDENING < outputs:
        return 0
    return max(before - after, 0) * outputs


def split_linear(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    if (linear := as_linear(node, effects)) is None:
        return None
    last_axis = tensor(node).ndim - 1
    pieces, axis = as_concatenation(linear.x, effects) or ([linear.x], last_axis)
    gathers = {piece: gather for piece in pieces if (gather := as_gather(piece, effects))}
    gathers = {piece: gather for piece, gather in gathers.items() if gather.dim != last_axis}
    if not gathers:
        return None
    if axis != last_axis:
        raise Decline("the concatenation is not along the features")
    require_regular(node)

    outputs = elements(tensor(node).shape[-1:]) or 0
    saved = {piece: _saved_multiplies(gather, outputs) for piece, gather in gathers.items()}
    context.require_gain(
        any(saved.values()), "each table is too thin, or has no fewer rows than are gathered"
    )
    context.require_large(node, MIN_BYTES_WITH_PLAN)
    if tensor(node).is_cpu:
        context.require_gain(sum(saved.values()) >= MIN_CPU_MULTIPLIES, "it would save too little")
    if not context.settings.force:
        gathers = {piece: gather for piece, gather in gathers.items() if saved[piece]}

    # Everything is read at the linear now, so it must still be what the gathers and `cat` read.
    for gather in gathers.values():
        editor.check_movable(gather.node, node, [gather.table, gather.index, gather.node])
    if linear.x not in pieces:
        editor.check_movable(linear.x, node, [*pieces, linear.x])

    terms: list[_Term] = []
    for projected, group in groupby(pieces, key=gathers.__contains__):
        run = list(group)
        terms += [_Term([p], gathers[p]) for p in run] if projected else [_Term(run, None)]
    _rewrite(editor, linear, terms)
    return f"projected {len(gathers)} of {len(pieces)} inputs before gathering"


def _rewrite(editor: Editor, linear: Linear, terms: list[_Term]) -> None:
    node, dtype = linear.node, tensor(linear.node).dtype
    widths = [sum(int(tensor(piece).shape[-1]) for piece in term.pieces) for term in terms]
    biased = next((term for term in terms if not term.gather), terms[0])
    results = []
    for term, columns in zip(terms, editor.emit_columns(node, linear, widths), strict=True):
        if term.gather:
            x = term.gather.table
        elif len(term.pieces) == 1:
            [x] = term.pieces
        else:
            x = editor.emit(node, torch.cat, term.pieces, -1)
        parameters = [columns] + ([linear.bias] if term is biased and linear.bias else [])
        operands = [editor.emit_cast(node, parameter, dtype) for parameter in parameters]
        product = project if term.gather else F.linear
        result = editor.emit(node, product, editor.emit_kept(node, x, linear), *operands)
        results.append(_emit_gather(editor, node, result, term.gather) if term.gather else result)
    total = reduce(lambda a, b: editor.emit(node, operator.add, a, b), results)
    editor.replace((node, total))


def _emit_gather(editor: Editor, anchor: Node, table: Node, like: Gather) -> Node:
    index = (
        like.index if tensor(like.index).ndim == 1 else editor.emit(anchor, "flatten", like.index)
    )
    if like.wrap:
        return editor.emit(anchor, operator.getitem, table, (*[slice(None)] * like.dim, index))
    return editor.emit(anchor, "index_select", table, like.dim, index)
