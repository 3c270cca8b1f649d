"""messages: all the work between gathers and a reduction over segments runs in generated kernels.

    p = segment_softmax((q[r] * k[s]).sum(-1), r);  zeros.index_add(0, r, p[..., None] * v[s])
        ->   messages(q, k, v, plan(r), plan(s))

No tensor with a whole row for each edge is written, forward or backward. Values are float32 from
the loads to the results, and there are no atomics.
Near miss: the plain sum of a matmul's result, which `norm` or `segment_sum` takes.
"""

import itertools
import math

import torch
from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import Effects
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.recognise.norms import as_norm
from meshfuse.graph.recognise.spellings import SegmentReduction
from meshfuse.graph.values import RETRACED, tensor
from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.messages import messages
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.fuse.messages.first_layers import first_layer
from meshfuse.passes.fuse.messages.record import record
from meshfuse.passes.fuse.messages.region import Finder, Region, reduce_alike, reduction_of
from meshfuse.passes.fuse.messages.replacement import Replacement, early_readers
from meshfuse.passes.fuse.messages.steps import Kind, features, fits_a_kernel
from meshfuse.passes.materialised import comes_from_memory
from meshfuse.passes.profit import MIN_BYTES_WITH_PLAN, SEGMENT_MIN_ROW_BYTES
from meshfuse.rows.program import UnsupportedError


def _is_plain_sum(region: Region, effects: Effects) -> bool:
    """Whether it only normalises, adds and sums rows that are in memory, which is for `norm`."""
    root, *others = region.roots
    work = {node for node, step in region.steps.items() if step.kind is not Kind.VIEW}
    near = work.union(*(node.all_input_nodes for node in work))  # a weight may follow one call
    norms = [found for node in near for found in as_norm(node, effects)]
    work -= {node for found in norms for node in (found.node, *found.members)}
    is_plain = all(node is root.node or call_named(node, "add") for node in work)
    return is_plain and not others and root.kind in ("sum", "mean")


def _neighbours(last: Node, region: Region, effects: Effects, *, later: bool) -> list[Node]:
    """The reductions on one side of `last` that neither need it nor are needed by it.

    The search ends at the next layer, so that a deep network takes linear time.
    """
    found, related, node = [], {last}, last
    while (node := node.next if later else node.prev).op not in ("root", "output"):
        if is_related := not related.isdisjoint(node.all_input_nodes if later else node.users):
            related.add(node)
        if node in region.steps or not (node.target is messages or reduction_of(node, effects)):
            continue
        if is_related:
            break
        found.append(node)
    return found


def _with_siblings(last: SegmentReduction, finder: Finder, editor: Editor) -> Region:
    """Other reductions of the same message join it, as PNA's mean, deviation, min and max do."""
    region, effects = finder.region([last]), editor.effects
    sides = (_neighbours(last.node, region, effects, later=later) for later in (False, True))
    for node in sorted(itertools.chain(*sides), reverse=True):
        other = None if node in region.steps else reduction_of(node, effects)
        if other is None or not reduce_alike(other, last) or not fits_a_kernel(node, other.dim):
            continue
        if not effects.same_mode(node, last.node):
            continue
        if any(finder.shares_rows(other, root) for root in region.roots):
            wider = finder.region([*region.roots, other])
            early = early_readers(wider)
            if early is not None and all(map(effects.is_removable, early)):
                region = wider
    return region


def _is_read_by_gradient(region: Region) -> bool:
    """Whether it is a float32 sum whose rows a written-out gradient reads too.

    Inductor does both in one pass over those rows, and adds their gradients up as it computes them.
    By its schedule, a training step on SchNet's forces then moves 88 edge tensors instead of 100.
    """
    if (
        not region.roots
        or RETRACED not in region.roots[0].node.meta
        or torch.are_deterministic_algorithms_enabled()
    ):
        return False
    reductions = [step.reduction for step in region.steps.values() if step.reduction]
    if any(r.kind != "sum" or tensor(r.node).dtype != torch.float32 for r in reductions):
        return False
    loaded = (row for step in region.steps.values() for row in step.rows if row not in region.steps)
    return any(user not in region.steps for row in loaded for user in row.users)


def _require_gain(region: Region, context: Context) -> None:
    on_edges = [node for node in region.steps if node not in region.on_segments]
    on_edges = [node for node in on_edges if not region.steps[node].reduction]
    on_edges += [root.values for root in region.roots]
    largest = max(on_edges, key=lambda n: likely_elements(n) * tensor(n).itemsize)
    context.require_large(largest, MIN_BYTES_WITH_PLAN)
    axis = region.steps[largest].axis if largest in region.steps else region.roots[0].dim
    size = math.prod(features(largest, axis)) * tensor(largest).itemsize
    context.require_gain(size >= SEGMENT_MIN_ROW_BYTES, f"rows of {size} bytes do not repay a sort")
    context.require_gain(
        not _is_read_by_gradient(region),
        "float32 atomics move fewer bytes here, because the gradient reads the same rows",
    )


def _fuse(last: SegmentReduction, context: Context) -> str | None:
    editor = context.editor
    if comes_from_memory(last.values) and last.kind in ("sum", "mean"):
        return None
    require_kernels(last.node, last.values)
    if not fits_a_kernel(last.node, last.dim):
        raise Decline("its rows are too wide for one kernel, or their shape is not fixed")
    region = _with_siblings(last, Finder(editor.effects), editor)
    if _is_plain_sum(region, editor.effects):
        return None
    return _replace(region, context)


def _replace(region: Region, context: Context) -> str:
    require_regular(*region.results)
    require_kernels(
        *(node for node in region.inputs if tensor(node).is_floating_point() and tensor(node).ndim)
    )
    _require_gain(region, context)
    replacement = Replacement(region, context.editor)
    try:
        recording = record(region)
    except UnsupportedError as reason:
        raise Decline(str(reason)) from None
    reductions = [step.reduction for step in region.steps.values() if step.reduction]
    for each in reductions:
        if each.kind in ("sum", "mean"):
            context.record.apply("segment_sum", each.node, "taken into the messages before it")
    operands = replacement.emit_operands(recording.operands, recording.read_in_backward)
    plans, segments = replacement.emit_plans(recording.indices)
    weights = replacement.emit_operands(recording.weights, ())
    batch = replacement.emit_sizes(region.batch)
    recipe = recording.recipe.as_text()
    replacement.finish(messages, recipe, operands, weights, plans, segments, batch)
    what = f"fused {len(region.steps) - len(reductions)} calls and {len(reductions)} reductions"
    return what + ", and folded an edge linear into the nodes" * bool(recording.weights)


def fuse_messages(node: Node, context: Context) -> str | None:
    """The calls are offered last first, so that a softmax is found from the sum that it weighs."""
    last = reduction_of(node, context.editor.effects)
    return _fuse(last, context) if last else None


def fuse_first_layer(node: Node, context: Context) -> str | None:
    region = first_layer(node, context.editor.effects)
    has_kernels = region and not why_no_kernels(tensor(node).device, tensor(node).dtype)
    return _replace(region, context) if region and has_kernels else None
