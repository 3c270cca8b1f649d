"""affine: a matmul takes in its bias, gathered rows and activation, and the linears that follow.

    h = act(x W^T + b + p[s] + q[r]);  y = h V^T + c   ->   y = mlp(x, ...)

The sum may have any order, constants and dense addends; `x` may be a concatenation, never built.
The run goes on while each result has one reader, and ends before one that has another. The sum is
rounded once. Near miss: `silu(linear(x)) * y`, where Inductor computes the activation for nothing.
"""

import operator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.editor import Editor, SizeSource, sole_user, source_nodes
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.activations import activation_of
from meshfuse.graph.recognise.norms import is_normalised
from meshfuse.graph.recognise.spellings import (
    Gather,
    Linear,
    as_add,
    as_concatenation,
    as_gather,
    as_linear,
    as_shift,
    uncast,
)
from meshfuse.graph.values import is_one, row_width, same_shape, same_size, tensor
from meshfuse.ops.alignment import aligned
from meshfuse.ops.cublas import has_epilogue_for
from meshfuse.ops.layer import judged_width, kernel_wins
from meshfuse.ops.mlp import IDENTITY, mlp
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_known_sizes, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.fuse.shared_input_linears import gains_by_sharing_input
from meshfuse.passes.lower.plans import PlanRequest
from meshfuse.passes.materialised import goes_to_memory, is_matmul

# A layer's sum nests no deeper than this, so that a long residual stream is not taken for one.
_MAX_SUMS = 6


@dataclass
class _Layer:
    """act(sum of the terms), with the nodes that spell it; the last of them is the result."""

    linears: list[Linear] = field(default_factory=list)
    gathers: list[Gather] = field(default_factory=list)
    splits: list[Node] = field(default_factory=list)  # what `split_linear` has left
    addends: list[Node] = field(default_factory=list)
    biases: list[Node] = field(default_factory=list)
    shift: float = 0.0
    activation: str | None = None
    members: list[Node] = field(default_factory=list)

    @property
    def result(self) -> Node:
        return self.members[-1]


def _is_bias(term: Node, total: Node) -> bool:
    """Whether `term` is one row, with any number of axes, that `total` repeats."""
    shape, full = tensor(term).shape, tensor(total).shape
    is_row = 0 < len(shape) <= len(full) and all(map(is_one, shape[:-1]))
    return is_row and same_size(shape[-1], full[-1])


def _is_constant(term: Node, total: Node, effects: Effects) -> bool:
    """Whether `term` is a bias. If `total` has one row, its other terms have that shape too."""
    is_compound = is_matmul(term) or as_gather(term, effects) or _terms(term, effects)
    return _is_bias(term, total) and not (is_compound and tensor(term).ndim > 1)


def _terms(total: Node, effects: Effects) -> tuple[Any, Any] | None:
    """The operands of a sum: tensors like `total`, or one such and a bias or a number."""
    if (shift := as_shift(total, effects)) is not None:
        return shift
    if (operands := as_add(total, effects)) is None or operands[0] is operands[1]:
        return None
    result = tensor(total)
    for operand in operands:
        value = tensor(operand)
        fits = same_shape(value.shape, result.shape) or _is_bias(operand, total)
        if not fits or value.dtype != result.dtype or value.device != result.device:
            return None
    return operands


def _collect(term: Any, total: Node, layer: _Layer, effects: Effects, depth: int = 0) -> None:
    """Add `term` to `layer`. A term that something else reads too stays, as a dense addend."""
    if not isinstance(term, Node):
        layer.shift += term
        return
    is_whole = tensor(term).ndim > 1 and same_shape(tensor(term).shape, tensor(total).shape)
    exclusive = is_whole and (depth == 0 or len(term.users) == 1)
    if exclusive and depth < _MAX_SUMS and (operands := _terms(term, effects)):
        for operand in operands:
            _collect(operand, total, layer, effects, depth + 1)
    elif exclusive and term.target is sum_terms:
        _collect_split(term, total, layer, effects)
    elif exclusive and (linear := as_linear(term, effects)):
        layer.linears.append(linear)
        layer.biases += [] if linear.bias is None else [linear.bias]
    elif exclusive and (gather := as_gather(term, effects)) and gather.dim < tensor(term).ndim - 1:
        layer.gathers.append(gather)
    else:
        (layer.biases if _is_bias(term, total) else layer.addends).append(term)
        return
    layer.members.append(term)


def _collect_split(split: Node, total: Node, layer: _Layer, effects: Effects) -> None:
    terms = arguments_of(split)
    inputs, weights, bias = terms["inputs"], terms["weights"], terms["bias"]
    for rows in terms["gathered"]:
        _collect(rows, total, layer, effects, _MAX_SUMS)
    layer.splits.append(split)
    layer.linears += [
        Linear(split, x, w, None, False) for x, w in zip(inputs, weights, strict=True)
    ]
    layer.biases += [] if bias is None else [bias]


def _layer_around(term: Node, effects: Effects, *, bias_only: bool = False) -> _Layer:
    total = term
    for _ in range(_MAX_SUMS):
        user = sole_user(total)
        if user is None or not (operands := _terms(user, effects)):
            break
        other = operands[operands[0] is total]
        if not same_shape(tensor(total).shape, tensor(user).shape):
            break
        if bias_only and isinstance(other, Node) and not _is_constant(other, user, effects):
            break
        total = user
    layer = _Layer()
    _collect(total, total, layer, effects)
    if layer.members and (activation := activation_of(total, effects)):
        layer.activation, calls = activation
        layer.members += calls
    return layer


def _next_layer(layer: _Layer, effects: Effects) -> _Layer | None:
    x, user = layer.result, sole_user(layer.result)
    if user and uncast(user, effects) is x and tensor(user).dtype == torch.float32:
        x, user = user, sole_user(user)  # autocast narrows it again, to the same bits
    linear = as_linear(user, effects) if user and layer.activation else None
    if linear is None or linear.x is not x or linear.weight is x:
        return None
    if tensor(linear.node).dtype != tensor(layer.result).dtype:
        return None
    if _layer_around(linear.node, effects).gathers:
        return None  # it gains more as the start of a run of its own
    following = _layer_around(linear.node, effects, bias_only=True)
    if x is not layer.result:
        following.members.insert(0, x)
    return following if effects.same_mode(layer.result, following.result) else None


def _pieces(linear: Linear, effects: Effects) -> list[Node]:
    """What `linear` multiplies: the pieces of a concatenation, if the kernel can take them."""
    pieces, axis = as_concatenation(linear.x, effects) or ([], 0)
    if pieces and axis == tensor(linear.x).ndim - 1 and len(linear.x.users) == 1:
        result = linear.node
        if kernel_wins(
            [row_width(piece) for piece in pieces], row_width(result), tensor(result).dtype
        ):
            return pieces
    return [linear.x]


def _meets_a_norm(result: Node, effects: Effects) -> bool:
    """Whether `result` goes through a residual add into a norm.

    The `norm` rule takes in such an add if both its terms are in memory.
    """
    user = sole_user(result)
    return user is not None and as_add(user, effects) is not None and is_normalised(user, effects)


def _first_layer(node: Node, effects: Effects) -> _Layer | None:
    """The layer that starts at `node`, if there is anything in it for the rule to take."""
    linear = as_linear(node, effects)
    if not (linear or node.target is sum_terms or as_gather(node, effects)):
        return None
    layer = _layer_around(node, effects)
    if layer.activation or layer.gathers:
        starts = [term.node for term in layer.linears] or layer.splits
        starts = starts or [gather.node for gather in layer.gathers]
        return layer if node is min(starts, default=None) else None
    layer = _layer_around(node, effects, bias_only=True)
    if linear is None or [term.node for term in layer.linears] != [node]:
        return None
    is_odd = judged_width(row_width(node), tensor(node).dtype) != row_width(node)
    has_bias = layer.result is not node
    if has_bias and _meets_a_norm(layer.result, effects):
        return layer
    return layer if (has_bias or is_odd) and goes_to_memory(layer.result) else None


def _require_gain(layers: list[_Layer], depths: list[int], context: Context) -> None:
    first, result = layers[0], layers[-1].result
    if first.gathers:
        context.require_large(first.result, profit.MIN_BYTES_WITH_PLAN)
        return
    width, dtype = row_width(first.result), tensor(first.result).dtype
    is_lone = len(depths) == 1 and not first.addends
    written = judged_width(width, dtype, is_lone)
    pays = kernel_wins([*map(aligned, depths)], written, dtype)
    if is_lone and (first.biases or first.shift):
        like = tensor(first.result)
        pays |= has_epilogue_for(
            (width, depths[0]), like.device, first.activation, like.requires_grad
        )
        pays |= first.activation is None and first.result is not first.linears[0].node
    context.require_gain(
        pays, f"cuBLAS is faster at {dtype} with {sum(depths)} inputs and {width} outputs"
    )
    context.require_gain(
        len(layers) > 1 or goes_to_memory(result) or (is_lone and first.activation is None),
        "Inductor fuses the activation with the pointwise work that follows",
    )
    # Each further piece of a concatenation is two more matmuls in backward, for the host to start.
    further = len(depths) - len(first.linears)
    if further > 1 and tensor(first.result).requires_grad and not context.settings.cuda_graphs:
        context.require_large(first.result, profit.MIN_BYTES)


def affine(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    if (first := _first_layer(node, effects)) is None:
        return None
    has_only_a_bias = len(first.biases) == 1 and len(first.members) == 2 and not first.shift
    if has_only_a_bias and not first.activation and gains_by_sharing_input(node, context):
        return None
    layers = [first]
    while following := _next_layer(layers[-1], effects):
        layers.append(following)

    linears = [linear for layer in layers for linear in layer.linears]
    if not linears or (first.shift and not first.linears):
        return None
    result = layers[-1].result
    require_kernels(*(linear.node for linear in linears), *first.splits)
    require_known_sizes(*(linear.weight for linear in linears))
    require_regular(result, *(linear.node for linear in linears))
    pieces = [_pieces(linear, effects) for linear in first.linears]
    depths = [row_width(piece) for group in pieces for piece in group]
    _require_gain(layers, depths, context)

    plans = [PlanRequest.of(editor, g.index, g.table, g.dim, g.wrap) for g in first.gathers]
    members = [member for layer in layers for member in layer.members]
    members += [ln.x for ln, group in zip(first.linears, pieces, strict=True) if group != [ln.x]]
    inputs = [piece for group in pieces for piece in group] + first.addends
    inputs += [linear.weight for linear in linears] + [b for layer in layers for b in layer.biases]
    inputs += [g.table for g in first.gathers] + [n for plan in plans for n in plan.inputs]
    shape = [editor.locate(size) for size in tensor(result).shape]
    anchor = editor.place(members, inputs + source_nodes(shape))
    editor.replace((result, _emit(editor, anchor, layers, pieces, plans, shape)))
    return f"fused {len(linears)} linears and {len(first.gathers)} gathers"


def _emit_bias(editor: Editor, anchor: Node, layer: _Layer) -> Node | None:
    rows = [b if tensor(b).ndim == 1 else editor.emit(anchor, "flatten", b) for b in layer.biases]
    if layer.shift and not rows:
        source = layer.linears[0].weight
        rows = [editor.emit(anchor, "new_zeros", source, [int(tensor(layer.result).shape[-1])])]
    terms: list[Any] = [*rows, layer.shift] if layer.shift else rows
    return reduce(lambda a, b: editor.emit(anchor, operator.add, a, b), terms) if terms else None


def _emit(
    editor: Editor,
    anchor: Node,
    layers: list[_Layer],
    pieces: list[list[Node]],
    plans: list[PlanRequest],
    shape: list[SizeSource],
) -> Node:
    first, result = layers[0], tensor(layers[-1].result)
    inputs, weights = [], []
    for linear, group in zip(first.linears, pieces, strict=True):
        is_whole = group == [linear.x]
        inputs += group if is_whole else [editor.emit_kept(anchor, p, linear) for p in group]
        weights += editor.emit_columns(anchor, linear, [int(tensor(p).shape[-1]) for p in group])
    for layer in layers[1:]:
        weights += editor.emit_columns(anchor, layer.linears[0], [])
    biases = [_emit_bias(editor, anchor, layer) for layer in layers]
    return editor.emit(
        anchor,
        mlp,
        inputs,
        weights,
        biases,
        [layer.activation or IDENTITY for layer in layers],
        [gather.table for gather in first.gathers] + first.addends,
        [part for plan in plans for part in plan.emit(editor, anchor)],
        editor.emit_sizes(anchor, shape),
        result.dtype,
        not first.gathers and goes_to_memory(layers[-1].result),
        like=result,
    )
