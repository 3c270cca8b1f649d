"""dense_layers: narrow linears and the work around them are one kernel, with weights on chip.

    e2 = e + norm(relu(e W1 + p[s] + q[r]) W2);  zeros.index_add(0, r, e2)
        ->   dense_layers(e, p, q, W1, W2, plan(r), plan(s))

In inference no hidden layer reaches memory. Training keeps the first and computes others again.
A node's MLP is the same program without an index. There are no atomics.
Near miss: a layer of width 512, whose weight does not fit on chip. `affine` takes that.
"""

from functools import partial

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.values import RETRACED, row_width, tensor
from meshfuse.kernels.runtime.limits import runs_hopper_kernels, why_no_kernels
from meshfuse.ops.dense_layers import dense_layers
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_known_sizes
from meshfuse.passes.context import Context
from meshfuse.passes.fuse.dense_layers.gates import cut_in_two, is_gated
from meshfuse.passes.fuse.dense_layers.layers import Layer, as_layer
from meshfuse.passes.fuse.dense_layers.record import record
from meshfuse.passes.fuse.dense_layers.region import Grower, is_narrow
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.replacement import Replacement
from meshfuse.passes.fuse.messages.steps import Kind, as_step
from meshfuse.rows.dense.stages import MAX_SUMMED_WEIGHT, MAX_WEIGHT_BYTES, MAX_WIDTH, padded
from meshfuse.rows.program import UnsupportedError


def _is_crowded(layers: list[Layer], parts: int = 1) -> bool:
    """Whether the layers, each cut into so many parts, leave a thread hardly any registers."""
    widest = max((max(n // parts, k) for layer in layers for n, k in layer.shapes), default=0)
    return layers[0].dtype == torch.float32 or widest > profit.DENSE_NARROW_WIDTH


def _pays(context: Context, layers: list[Layer], parts: int = 1) -> bool:
    sizes = (n // parts * k for layer in layers for n, k in layer.shapes)
    is_short = len(layers) <= profit.DENSE_MAX_CROWDED_LAYERS or not _is_crowded(layers, parts)
    is_tf32 = layers[0].dtype == torch.float32
    most = profit.DENSE_MAX_TF32_WEIGHT if is_tf32 else profit.DENSE_MAX_WEIGHT
    return context.settings.force or (is_short and max(sizes, default=0) <= most)


def _can_start(node: Node, layer: Layer, context: Context, parts: int = 1) -> bool:
    """Whether the layer can, or each of so many equal parts of it.

    Other layers are left to the later rules, which say what they do with them.
    """
    device = tensor(node).device
    if layer.dtype == torch.float32 and not internals.allows_tf32():
        return False
    if why_no_kernels(device, layer.dtype) or not runs_hopper_kernels(device):
        return False
    if RETRACED in node.meta:  # a written-out gradient reads every hidden layer
        return False
    if not layer.products or any(1 in (n // parts, k) for n, k in layer.shapes):
        return False
    if not is_narrow(node, layer.axis, parts * MAX_WIDTH):
        return False
    if not all(is_narrow(row, layer.axis) for row in layer.rows):
        return False
    is_thin = as_step(node, layer.axis, context.editor.effects) is not None  # it is for `messages`
    fits = layer.bytes_on_chip <= parts * MAX_WEIGHT_BYTES
    return not is_thin and fits and _pays(context, [layer], parts)


def cut_gated_linear(node: Node, context: Context) -> None:
    """What this makes possible is reported by `fuse_dense_layers`."""
    editor = context.editor
    layer = as_layer(node, editor.effects) if is_gated(node, editor) else None
    if layer and _can_start(node, layer, context, parts=2):
        context.require_large(node, 2 * profit.DENSE_MIN_BYTES)
        cut_in_two(node, editor)


def _saves_a_pass(region: Region) -> bool:
    """A lone layer needs work to take in, and a weight whose gradient the kernel can sum."""
    layers = [step for step in region.steps.values() if isinstance(step, Layer) and step.products]
    has_work = any(step.kind not in (Kind.VIEW, Kind.DENSE) for step in region.steps.values())
    is_small = all(padded(n) * padded(k) <= MAX_SUMMED_WEIGHT for n, k in layers[0].shapes)
    return len(layers) > 1 or (has_work and is_small)


def _require_size(region: Region, context: Context) -> None:
    on_rows = (node for node, step in region.steps.items() if not step.reduction)
    has_plan = any(step.gather or step.reduction for step in region.steps.values())
    least = profit.MIN_BYTES_WITH_PLAN if has_plan else profit.DENSE_MIN_BYTES
    context.require_large(max(on_rows, key=likely_elements), least)


def _require_registers(region: Region, context: Context) -> None:
    steps = region.steps
    rows = region.rows_read | {node for node, step in steps.items() if step.gather}
    count = sum(row_width(row) > 1 for row in rows)
    context.require_gain(
        count <= profit.DENSE_MAX_CROWDED_INPUTS
        or not _is_crowded([step for step in steps.values() if isinstance(step, Layer)]),
        f"its backward would not hold the rows of {count} inputs in registers",
    )


def fuse_dense_layers(node: Node, context: Context) -> str | None:
    editor = context.editor
    if (layer := as_layer(node, editor.effects)) is None or not _can_start(node, layer, context):
        return None
    region = Grower(node, layer, editor.effects, partial(_pays, context)).region()
    if region is None or not _saves_a_pass(region):
        return None
    floats = (
        each for each in region.inputs if tensor(each).is_floating_point() and tensor(each).ndim
    )
    require_kernels(*region.results, *floats)
    require_known_sizes(*(weight for step in region.steps.values() for weight in step.weights))
    _require_size(region, context)
    _require_registers(region, context)
    replacement = Replacement(region, editor)
    try:
        recording = record(region, editor)
    except UnsupportedError as reason:
        raise Decline(str(reason)) from None
    for root in region.roots:
        context.record.apply("segment_sum", root.node, "taken into the dense layers before it")
    recipe = recording.recipe
    operands = replacement.emit_operands(recording.operands, recipe.backward.reads)
    plans, segments = replacement.emit_plans(recording.indices)
    *batch, rows = replacement.emit_sizes(tensor(node).shape[:-1])
    replacement.finish(dense_layers, recipe.as_text(), operands, plans, segments, batch, rows)
    layers = sum(isinstance(step, Layer) for step in region.steps.values())
    return f"fused {layers} linears with {len(region.steps) - layers} other calls"
