"""split_linear: project each node once and then gather, instead of projecting once per edge.

    linear(cat(e, x[s], x[r]), W, b)   ->   e We^T + b + (x Ws^T)[s] + (x Wr^T)[r]

W's columns are cut as the concatenation is, in any order, and `linear(x[s])` is the case of one
piece. The terms stay in float32 until they are summed, since large ones may cancel.
`receivers`, `slices`, `differences` and `terms` bring programs to this form, or go on from it.
Near miss: a table with more rows than are gathered from it.
"""

import operator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.recognise.spellings import (
    Gather,
    Linear,
    as_concatenation,
    as_gather,
    as_linear,
)
from meshfuse.graph.values import elements, same_shape, tensor
from meshfuse.ops.projection import gathered_rows, project
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes import profit
from meshfuse.passes.checks import require_known_sizes, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.differences import (
    Difference,
    as_difference,
    check_difference,
    emit_tables,
)


@dataclass(frozen=True)
class _Term:
    pieces: list[Node]
    source: Gather | Difference | None  # set if the one piece has work that moves to the nodes


def _saved_multiplies(gather: Gather, outputs: int) -> int:
    """What projecting the table saves over projecting the gathered rows; 0 if it would not pay."""
    before, after = likely_elements(gather.node), likely_elements(gather.table)
    if (elements(tensor(gather.table).shape[-1:]) or 0) * profit.SPLIT_MAX_WIDENING < outputs:
        return 0
    return max(before - after, 0) * outputs


def _require_cpu_gain(linear: Linear, saved: int, context: Context) -> None:
    context.require_gain(saved >= profit.SPLIT_MIN_CPU_MULTIPLIES, "it would save too little")
    result = tensor(linear.node)
    if result.element_size() == 2 and internals.has_amx(result.dtype):
        whole = likely_elements(linear.x) * (elements(result.shape[-1:]) or 0)
        context.require_gain(
            (whole - saved) * profit.AMX_SPEED < whole,
            "this CPU is faster on all rows in half precision",
        )


def _guard_proportions(gather: Gather) -> None:
    """Have Dynamo compile again for a call that takes a few rows of a large table.

    Projecting the whole table for those can take hundreds of times as long as the linear did.
    """
    rows, taken = (tensor(each).shape[gather.dim] for each in (gather.table, gather.node))
    over, under = profit.SPLIT_MAX_TABLE_GROWTH.as_integer_ratio()
    if elements([rows, taken]) is not None:  # a size that depends on data cannot be guarded on
        bool(rows * under <= taken * over)  # asking a symbolic size adds the guard


def _differences(linear: Linear, pieces: list[Node], context: Context) -> dict[Node, Difference]:
    """The pieces that subtract rows and can get their gradient on the nodes. Reports the others."""
    found = {}
    for piece in pieces:
        if difference := as_difference(piece, context.editor.effects):
            try:
                check_difference(difference, linear, context)
            except Decline as reason:
                context.record.decline(context.name, piece, str(reason))
            else:
                found[piece] = difference
    return found


def split_linear(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    if (linear := as_linear(node, effects)) is None:
        return None
    last_axis = tensor(node).ndim - 1
    pieces, axis = as_concatenation(linear.x, effects) or ([linear.x], last_axis)
    gathers = {piece: gather for piece in pieces if (gather := as_gather(piece, effects))}
    gathers = {piece: gather for piece, gather in gathers.items() if gather.dim != last_axis}
    differences = _differences(linear, pieces, context) if axis == last_axis else {}
    if not gathers and not differences:
        return None
    if axis != last_axis:
        raise Decline("the concatenation is not along the features")
    require_regular(node)
    require_known_sizes(linear.weight)

    outputs = elements(tensor(node).shape[-1:]) or 0
    saved = {piece: _saved_multiplies(gather, outputs) for piece, gather in gathers.items()}
    saved |= {piece: _saved_multiplies(each.plus, outputs) for piece, each in differences.items()}
    context.require_gain(
        any(saved.values()), "each table is too thin, or has no fewer rows than are gathered"
    )
    context.require_large(node, profit.MIN_BYTES_WITH_PLAN)
    if tensor(node).is_cpu:
        _require_cpu_gain(linear, sum(saved.values()), context)
    if not context.settings.force:
        gathers = {piece: gather for piece, gather in gathers.items() if saved[piece]}

    # Everything is read at the linear now, so it must still be what the gathers and `cat` read.
    for gather in gathers.values():
        editor.check_movable(gather.node, node, [gather.table, gather.index, gather.node])
    if linear.x not in pieces:
        editor.check_movable(linear.x, node, [*pieces, linear.x])

    if not context.settings.force:
        for gather in [*gathers.values(), *(each.plus for each in differences.values())]:
            _guard_proportions(gather)
    terms: list[_Term] = []
    sources: dict[Node, Gather | Difference] = {**gathers, **differences}
    for projected, group in groupby(pieces, key=sources.__contains__):
        run = list(group)
        terms += [_Term([p], sources[p]) for p in run] if projected else [_Term(run, None)]
    _rewrite(editor, linear, terms)
    return f"projected {len(sources)} of {len(pieces)} inputs before gathering"


def _rewrite(editor: Editor, linear: Linear, terms: list[_Term]) -> None:
    node, dtype = linear.node, tensor(linear.node).dtype
    widths = [sum(int(tensor(piece).shape[-1]) for piece in term.pieces) for term in terms]
    tables: list[tuple[Node, Gather]] = []
    inputs, weights = [], []
    for term, columns in zip(terms, editor.emit_columns(node, linear, widths), strict=True):
        weight = editor.emit_cast(node, columns, dtype)
        if isinstance(source := term.source, Gather):
            tables.append((_emit_projection(editor, linear, source, weight), source))
            continue
        x = term.pieces[0]
        x = editor.emit(node, torch.cat, term.pieces, -1) if len(term.pieces) > 1 else x
        x = editor.emit_kept(node, x, linear)
        if source:
            tables += emit_tables(editor, source, linear, weight)
            x = editor.emit(node, "detach", x)
        inputs.append(x)
        weights.append(weight)
    gathered = _emit_gathers(editor, node, tables)
    bias = linear.bias and editor.emit_cast(node, linear.bias, dtype)
    editor.replace((node, editor.emit(node, sum_terms, gathered, inputs, weights, bias, dtype)))


def _emit_gathers(editor: Editor, anchor: Node, tables: list[tuple[Node, Gather]]) -> list[Node]:
    """Tables of one shape that are gathered by the same index are added up first."""
    sums: list[tuple[Node, Gather]] = []
    for table, gather in tables:
        for at, (total, other) in enumerate(sums):
            is_same = (gather.index, gather.dim, gather.wrap) == (
                other.index,
                other.dim,
                other.wrap,
            )
            if is_same and same_shape(tensor(table).shape, tensor(total).shape):
                sums[at] = editor.emit(anchor, operator.add, total, table), other
                break
        else:
            sums.append((table, gather))
    return [editor.emit_gather(anchor, table, gather.dim, gather) for table, gather in sums]


def _emit_projection(editor: Editor, linear: Linear, gather: Gather, weight: Node) -> Node:
    node, is_gathered = linear.node, None
    if tensor(node).requires_grad and tensor(weight).requires_grad:
        size = editor.emit(node, "size", gather.table, gather.dim)
        is_gathered = editor.emit(node, gathered_rows, gather.index, size)
    table = editor.emit_kept(node, gather.table, linear)
    return editor.emit(node, project, table, weight, is_gathered, gather.dim)
