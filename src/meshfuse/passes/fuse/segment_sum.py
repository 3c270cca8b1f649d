"""segment_sum: a scatter that adds rows, or the backward of a gather, sums sorted segments.

    zeros.index_add(0, r, m)   ->   planned_sum(m, plan(r))
    x[s]                       ->   planned_gather(x, plan(s)), whose backward is that sum

There are no atomics and the sum is kept in float32. Heads and the members of a batch share one
plan. Where the kernel does not apply, a sum in half precision is still widened to float32: 1,000
ones make 1,000, not 256.
Near miss: `scatter_reduce` by "amax".
"""

import operator

import torch
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, source_nodes
from meshfuse.graph.recognise.spellings import (
    Gather,
    SegmentReduction,
    as_gather,
    as_lookup,
    as_segment_sum,
)
from meshfuse.graph.values import elements, tensor
from meshfuse.ops.segments import planned_gather, planned_sum, reference_sum
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.lower.plans import PlanRequest
from meshfuse.passes.materialised import is_matmul
from meshfuse.passes.simplify.sorted_segments import WAS_SORTED


def _require_gain(rows: Node, plan: PlanRequest, context: Context) -> None:
    value = tensor(rows)
    in_memory = is_matmul(rows)
    context.require_large(
        rows, profit.MIN_BYTES_WITH_PLAN if in_memory else profit.MIN_BYTES_FOR_PLAN_ALONE
    )
    size = (elements(value.shape[plan.row :]) or 0) * value.element_size()
    context.require_gain(
        size >= profit.SEGMENT_MIN_ROW_BYTES, f"rows of {size} bytes do not repay a sort"
    )
    context.require_gain(
        value.dtype != torch.float32 or in_memory or torch.are_deterministic_algorithms_enabled(),
        "float32 atomics are faster here, because Inductor adds the rows as it computes them",
    )


def _finish(editor: Editor, total: SegmentReduction, sums: Node) -> None:
    if total.base is not None:
        sums = editor.emit(total.node, operator.add, total.base, sums)
    editor.replace((total.node, sums))


def _fuse_sum(total: SegmentReduction, context: Context) -> str:
    editor, node = context.editor, total.node
    require_kernels(total.values, node)
    plan = PlanRequest.of(editor, total.index, node, total.dim, total.wrap)
    if WAS_SORTED not in node.meta:
        _require_gain(total.values, plan, context)
    editor.place([node], plan.inputs)
    operands = total.values, plan.emit(editor, node, shared=True)
    layout = editor.emit_sizes(node, plan.shape), plan.dim, plan.row
    _finish(editor, total, editor.emit(node, planned_sum, *operands, *layout, total.mean))
    return "summed sorted segments"


def _widen_sum(total: SegmentReduction, context: Context) -> None:
    editor, node = context.editor, total.node
    source = editor.locate(tensor(node).shape[total.dim])
    editor.place([node], source_nodes([source]))
    operands = (total.values, total.index, total.dim, *editor.emit_sizes(node, [source]))
    _finish(editor, total, editor.emit(node, reference_sum, *operands, total.mean, total.wrap))


def _fuse_gather(gather: Gather, context: Context) -> str:
    editor, node = context.editor, gather.node
    require_kernels(gather.table, node)
    require_regular(node)
    plan = PlanRequest.of(editor, gather.index, gather.table, gather.dim, gather.wrap)
    _require_gain(node, plan, context)
    shape = [*plan.shape]
    shape[gather.dim] = editor.locate(tensor(node).shape[gather.dim])
    editor.place([node], plan.inputs + source_nodes(shape))
    operands = gather.table, plan.emit(editor, node, shared=True)
    layout = editor.emit_sizes(node, shape), plan.dim, plan.row
    editor.replace((node, editor.emit(node, planned_gather, *operands, *layout, like=tensor(node))))
    return "made the gather's backward a sum of sorted segments"


def segment_sum(node: Node, context: Context) -> str | None:
    effects = context.editor.effects
    if gather := as_gather(node, effects):
        has_backward = tensor(node).requires_grad and gather.dim < tensor(node).ndim - 1
        return _fuse_gather(gather, context) if has_backward else None
    if as_lookup(node, effects):
        raise Decline("the embedding's gradient skips padding, or is sparse or scaled by frequency")
    if (total := as_segment_sum(node, effects)) is None:
        return None
    require_regular(node)
    try:
        return _fuse_sum(total, context)
    except Decline as reason:
        if tensor(node).dtype not in (torch.float16, torch.bfloat16):
            raise
        _widen_sum(total, context)
        raise Decline(f"{reason}; the sum is only widened to float32") from None
