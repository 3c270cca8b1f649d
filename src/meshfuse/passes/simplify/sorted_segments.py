"""sorted_segments: calls that take offsets or lengths become gathers and scatters by an index.

    x.repeat_interleave(lengths, 0, output_size=n)   ->   x.index_select(0, i)
    segment_reduce(m, "sum", offsets=offsets)        ->   zeros.index_add(0, i, m)
    embedding_bag(s, x, offsets, mode="sum")         ->   zeros.index_add(0, i, x[s])
    norm(m).reshape(n, 3, -1).sum(1)                 ->   zeros.index_add(0, i, norm(m))

`i` holds each row's segment. The other rules know these forms, and calls with the same segments get
the same `i`, so `messages` finds a softmax in them. As `i` is in order, its plan skips the sort.
Near miss: the gradient of `segment_reduce`'s maximum, which no scatter has at ties.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.estimates import likely_size
from meshfuse.graph.recognise.norms import is_result_of_norm
from meshfuse.graph.recognise.sorted_forms import (
    Bags,
    GroupSum,
    Repeat,
    Segments,
    SortedReduction,
    as_bags,
    as_group_sum,
    as_repeat,
    as_sorted_reduction,
    lists_all_rows,
    offsets_behind,
    unviewed,
)
from meshfuse.graph.recognise.spellings import uncast
from meshfuse.graph.values import Size, elements, same_size, tensor
from meshfuse.kernels.runtime.limits import MAX_MESSAGE_WIDTH
from meshfuse.ops.offsets import segment_index
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.edge_index import emit_sorted_row

# Marks a scatter that had no atomics as it was written. `segment_sum` takes it at any size.
WAS_SORTED = "meshfuse_was_sorted"

Use = Repeat | SortedReduction
Emit = Callable[..., Node]


@dataclass
class _Group:
    """Calls whose segments come from one tensor, which keeps its value from `since` on."""

    source: Segments
    since: Node
    rows: Size
    uses: list[Use] = field(default_factory=list)


def _rows(use: Use) -> tuple[Node, int]:
    """The tensor with a row for each edge, and the axis of those rows."""
    return (use.node, use.dim) if isinstance(use, Repeat) else (use.values, 0)


def _join(use: Use, groups: list[_Group], editor: Editor) -> None:
    effects, (edges, axis) = editor.effects, _rows(use)
    bounds, form, since = unviewed(use.segments.bounds, effects), use.segments.form, use.node
    offsets = offsets_behind(bounds, effects) if form == "lengths" else None
    if offsets and not any(effects.write_between(n, bounds, use.node) for n in (bounds, offsets)):
        bounds, form, since = offsets, "offsets", bounds
    rows = tensor(edges).shape[axis]
    for group in groups:
        if (group.source.bounds, group.source.form) != (bounds, form):
            continue
        is_unchanged = not effects.write_between(bounds, min(group.since, since), use.node)
        if is_unchanged and effects.same_mode(group.since, since) and same_size(group.rows, rows):
            group.uses.append(use)
            return
    groups.append(_Group(Segments(bounds, form, covers=True), since, rows, [use]))


def _require_gain(rows: Size, row_bytes: int, near: Node, context: Context) -> None:
    context.require_large(near, profit.MIN_BYTES_WITH_PLAN, likely_size(rows, near) * row_bytes)
    is_wide = row_bytes >= profit.SEGMENT_MIN_ROW_BYTES
    context.require_gain(is_wide, f"rows of {row_bytes} bytes do not repay an index plan")


def _row_bytes(node: Node, axis: int) -> int:
    return (elements(tensor(node).shape[axis + 1 :]) or 0) * tensor(node).itemsize


def _emit_index(editor: Editor, anchor: Node, segments: Segments, rows: Size) -> Node:
    emit, offsets = partial(editor.emit, anchor), segments.bounds
    if segments.form == "offsets" and (known := emit_sorted_row(editor, anchor, offsets, rows)):
        return known
    if segments.form == "lengths":
        offsets = emit(F.pad, emit("cumsum", offsets, 0), [1, 0])
    [count] = editor.emit_sizes(anchor, [editor.locate(rows)])
    return emit(segment_index, offsets, count, segments.covers, segments.waits)


def _emit_scatter(emit: Emit, base: Node, index: Node, values: Node, kind: str) -> Node:
    """`base` counts as one more row, except in a mean."""
    if kind == "sum":
        total = emit("index_add", base, 0, index, values)
    else:
        line = emit("view", index, [-1, *[1] * (tensor(values).ndim - 1)])
        spread = emit("expand_as", line, values)
        total = emit("scatter_reduce", base, 0, spread, values, kind, include_self=kind != "mean")
    total.meta[WAS_SORTED] = True
    return total


def _reduce(editor: Editor, use: SortedReduction, index: Node, covers: bool) -> Node:
    """Where rows may lie outside the segments, they are reduced into one more, which is cut off."""
    node, values, segments = use.node, use.values, use.segments
    emit, is_vector = partial(editor.emit, node), tensor(values).ndim == 1
    values = emit("unsqueeze", values, 1) if is_vector else values
    row = tensor(node).shape[1:]
    sizes = editor.emit_sizes(node, [editor.locate(size) for size in row or [1]])
    length = tensor(segments.bounds).shape[0]
    [slots] = editor.emit_sizes(node, [editor.locate(length)])
    if more := (not covers) - (segments.form == "offsets"):
        like = length + more
        slots = (
            slots + more if isinstance(slots, int) else emit(operator.add, slots, more, like=like)
        )
    base = emit("new_full", values, [slots, *sizes], 0 if use.kind == "mean" else use.initial)
    result = _emit_scatter(emit, base, index, values, use.kind)
    result = result if covers else emit(operator.getitem, result, slice(None, -1))
    if math.isnan(use.initial) and use.kind == "mean":
        lengths = emit("diff", segments.bounds) if segments.form == "offsets" else segments.bounds
        is_empty = emit("view", emit(operator.eq, lengths, 0), [-1, *[1] * len(sizes)])
        result = emit("masked_fill", result, is_empty, math.nan)
    return emit("squeeze", result, 1) if is_vector else result


def _respell(group: _Group, context: Context) -> None:
    editor, uses = context.editor, group.uses
    # One large call is enough, since the thin ones, such as a softmax's, have to go with it.
    _require_gain(group.rows, max(_row_bytes(*_rows(use)) for use in uses), uses[0].node, context)
    # If one call needs its segments to hold every row, that is so for the others too.
    covers = any(use.segments.covers for use in uses)
    waits = any(use.segments.waits for use in uses)
    indices: dict[Segments, Node] = {}
    for use in uses:
        own = Segments(group.source.bounds, group.source.form, True, waits)
        own = own if covers else use.segments
        if own not in indices:
            indices[own] = _emit_index(editor, use.node, own, group.rows)
        # Read again, since an earlier call of the group may have been this one's operand.
        if repeat := as_repeat(use.node, editor.effects):
            new = editor.emit(use.node, "index_select", repeat.table, repeat.dim, indices[own])
        elif reduction := as_sorted_reduction(use.node, editor.effects):
            new = _reduce(editor, reduction, indices[own], covers)
        context.record.apply(context.name, use.node, "gave its segments an index")
        editor.replace((use.node, new))


def _respell_bags(bags: Bags, context: Context) -> None:
    editor, node, entries = context.editor, bags.node, bags.entries
    emit, (count, width) = partial(editor.emit, node), tensor(node).shape
    rows = tensor(entries).numel()
    if not 0 < (elements([width]) or 0) <= MAX_MESSAGE_WIDTH or not elements([count]):
        raise Decline("its result is empty, or its rows are too wide for one kernel")
    _require_gain(rows, _row_bytes(node, 0), node, context)

    [length] = editor.emit_sizes(node, [editor.locate(tensor(entries).shape[-1])])
    if bags.starts is None:
        lengths = emit("new_full", entries, [emit("size", entries, 0)], length)
        segments, entries = Segments(lengths, "lengths", True), emit("flatten", entries)
    else:  # as on a GPU in eager, the last bag takes all entries that are left
        starts = bags.starts
        starts = emit(operator.getitem, starts, slice(None, -1)) if bags.includes_end else starts
        offsets = emit(torch.cat, [starts, emit("new_full", starts, [1], length)])
        segments = Segments(offsets, "offsets", True)
    index = _emit_index(editor, node, segments, tensor(entries).shape[0])
    is_in_order = lists_all_rows(bags.entries, bags.table, editor.effects)
    values = bags.table if is_in_order else emit("index_select", bags.table, 0, entries)
    if bags.weights:
        values = emit(operator.mul, values, emit("reshape", bags.weights, [-1, 1]))
    base = emit("new_zeros", values, editor.emit_sizes(node, [*map(editor.locate, (count, width))]))
    context.record.apply(context.name, node, "made it a gather and a reduction by an index")
    editor.replace((node, _emit_scatter(emit, base, index, values, bags.kind)))


def _respell_group_sum(group: GroupSum, context: Context) -> None:
    """Inductor would fuse the sum with pointwise work, but has to write out a norm's rows first."""
    editor, node, values = context.editor, group.node, group.values
    emit, axis = partial(editor.emit, node), tensor(node).ndim - 2
    require_kernels(node, values)
    require_regular(node)
    context.require_large(values, profit.MIN_BYTES_WITH_PLAN)
    editor.check_movable(node.all_input_nodes[0], node, [values])
    readers = [user for user in node.users if uncast(user, editor.effects) is node]
    is_narrowed = (
        len(readers) == len(node.users) == 1 and tensor(readers[0]).dtype == tensor(values).dtype
    )
    result = readers[0] if is_narrowed and not editor.effects.is_overwritten(node) else node

    *leading, rows, width = editor.emit_sizes(node, [*map(editor.locate, tensor(values).shape)])
    count = tensor(node).shape[axis]
    groups = (
        rows // group.size
        if isinstance(rows, int)
        else emit(operator.floordiv, rows, group.size, like=count)
    )
    sizes = [*leading, groups, width]
    like = tensor(values).new_empty(tensor(values).shape[axis], dtype=torch.int64)
    numbers = emit(torch.arange, rows, device=tensor(node).device, like=like)
    index = emit(operator.floordiv, numbers, group.size)
    values = editor.emit_cast(node, values, tensor(result).dtype)
    total = emit("index_add", emit("new_zeros", values, sizes), axis, index, values)
    total.meta[WAS_SORTED] = True
    context.record.apply(context.name, node, "gave its groups of rows an index")
    editor.replace((result, total))


@contextmanager
def _declining(context: Context, *nodes: Node) -> Iterator[None]:
    try:
        yield
    except Decline as reason:
        for node in nodes:
            context.record.decline(context.name, node, str(reason))


def index_sorted_segments(context: Context) -> None:
    editor, effects, groups = context.editor, context.editor.effects, list[_Group]()
    for node in editor.nodes():
        with _declining(context, node):
            if bags := as_bags(node, effects):
                require_kernels(node)
                _respell_bags(bags, context)
            elif (rows := as_group_sum(node, effects)) and is_result_of_norm(rows.values, effects):
                _respell_group_sum(rows, context)
            elif use := as_repeat(node, effects) or as_sorted_reduction(node, effects):
                require_kernels(node, _rows(use)[0])
                require_regular(node)
                _join(use, groups, editor)
    for group in groups:
        with _declining(context, *(use.node for use in group.uses)):
            _respell(group, context)
