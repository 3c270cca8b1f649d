"""affine: a product takes in its bias, gathered rows and activation, and the linears that follow.

    h = act(x W^T + b + p[s] + q[r]);  y = h V^T + c   ->   y = mlp(x, ...)

The sum may have any order and dense addends; `x` may be a concatenation, which is then never built.
The run goes on while each result has one reader, and ends before one that has another. The sum is
rounded once. Near miss: a float32 product without gathers, where cuBLAS is already the best choice.
"""

import operator
from dataclasses import dataclass, field
from functools import reduce

from torch.fx import Node

from meshfuse.graph.editor import Editor, SizeSource, sole_user, source_nodes
from meshfuse.graph.effects import Effects
from meshfuse.graph.spellings import (
    Gather,
    Linear,
    as_activation,
    as_add,
    as_concatenation,
    as_gather,
    as_linear,
)
from meshfuse.graph.values import elements, same_shape, tensor
from meshfuse.ops.mlp import IDENTITY, mlp
from meshfuse.ops.product import aligned, kernel_wins
from meshfuse.rules.context import (
    MIN_BYTES,
    MIN_BYTES_WITH_PLAN,
    Context,
    require_kernels,
    require_regular,
)
from meshfuse.rules.plans import PlanRequest

# A layer's sum nests no deeper than this, so that a long residual stream is not taken for one.
_MAX_SUMS = 6


@dataclass
class _Layer:
    """act(sum of the terms), with the nodes that spell it; the last of them is the result."""

    linears: list[Linear] = field(default_factory=list)
    gathers: list[Gather] = field(default_factory=list)
    addends: list[Node] = field(default_factory=list)
    biases: list[Node] = field(default_factory=list)
    activation: str | None = None
    members: list[Node] = field(default_factory=list)

    @property
    def result(self) -> Node:
        return self.members[-1]


def _terms(total: Node, effects: Effects) -> tuple[Node, Node] | None:
    """The operands of a sum of tensors like `total`, or of one such tensor and a bias."""
    if (operands := as_add(total, effects)) is None or operands[0] is operands[1]:
        return None
    result = tensor(total)
    for value in map(tensor, operands):
        fits = same_shape(value.shape, result.shape[-1:] if value.ndim == 1 else result.shape)
        if not fits or value.dtype != result.dtype or value.device != result.device:
            return None
    return operands


def _collect(term: Node, layer: _Layer, effects: Effects, depth: int = 0) -> None:
    """Add `term` to `layer`. A term that something else reads too stays, as a dense addend."""
    exclusive = depth == 0 or len(term.users) == 1
    if tensor(term).ndim == 1:
        layer.biases.append(term)
        return
    if exclusive and depth < _MAX_SUMS and (operands := _terms(term, effects)):
        for operand in operands:
            _collect(operand, layer, effects, depth + 1)
    elif exclusive and (linear := as_linear(term, effects)):
        layer.linears.append(linear)
        layer.biases += [] if linear.bias is None else [linear.bias]
    elif exclusive and (gather := as_gather(term, effects)) and gather.dim < tensor(term).ndim - 1:
        layer.gathers.append(gather)
    else:
        layer.addends.append(term)
        return
    layer.members.append(term)


def _layer_around(term: Node, effects: Effects, *, bias_only: bool = False) -> _Layer:
    total = term
    for _ in range(_MAX_SUMS):
        user = sole_user(total)
        if user is None or not (operands := _terms(user, effects)):
            break
        if bias_only and all(tensor(operand).ndim > 1 for operand in operands):
            break
        total = user
    layer = _Layer()
    _collect(total, layer, effects)
    if (user := sole_user(total)) and (activation := as_activation(user, effects)):
        layer.activation = activation
        layer.members.append(user)
    return layer


def _next_layer(layer: _Layer, effects: Effects) -> _Layer | None:
    user = sole_user(layer.result)
    linear = as_linear(user, effects) if user and layer.activation else None
    if linear is None or linear.x is not layer.result or linear.weight is layer.result:
        return None
    if tensor(linear.node).dtype != tensor(layer.result).dtype:
        return None
    if _layer_around(linear.node, effects).gathers:
        return None  # it gains more as the start of a run of its own
    following = _layer_around(linear.node, effects, bias_only=True)
    return following if effects.same_mode(layer.result, following.result) else None


def _width(node: Node) -> int:
    return elements(tensor(node).shape[-1:]) or 0


def _pieces(linear: Linear, effects: Effects) -> list[Node]:
    """What `linear` multiplies: the pieces of a concatenation, if the kernel can take them."""
    pieces, axis = as_concatenation(linear.x, effects) or ([], 0)
    if pieces and axis == tensor(linear.x).ndim - 1 and len(linear.x.users) == 1:
        result = linear.node
        if kernel_wins([_width(piece) for piece in pieces], _width(result), tensor(result).dtype):
            return pieces
    return [linear.x]


def is_product(node: Node, context: Context) -> bool:
    """Whether `node` comes from a product, fused or not, and so is in memory whatever reads it."""
    return node.target is mlp or as_linear(node, context.editor.effects) is not None


def affine(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    if not (as_linear(node, effects) or as_gather(node, effects)):
        return None
    first = _layer_around(node, effects)
    starts = [term.node for term in first.linears or first.gathers]
    if not (first.activation or first.gathers) or node is not min(starts, default=None):
        return None
    layers = [first]
    while following := _next_layer(layers[-1], effects):
        layers.append(following)

    linears = [linear for layer in layers for linear in layer.linears]
    if not linears:
        return None
    result = layers[-1].result
    require_kernels(*(linear.node for linear in linears))
    require_regular(result, *(linear.node for linear in linears))
    pieces = [_pieces(linear, effects) for linear in first.linears]
    depths = [_width(piece) for group in pieces for piece in group]
    context.require_gain(
        bool(first.gathers)
        or kernel_wins([*map(aligned, depths)], _width(node), tensor(node).dtype),
        f"cuBLAS is faster at {tensor(node).dtype} with {sum(depths)} inputs "
        f"and {_width(node)} outputs",
    )
    context.require_large(node, MIN_BYTES_WITH_PLAN if first.gathers else MIN_BYTES)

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
    biases = [
        reduce(lambda a, b: editor.emit(anchor, operator.add, a, b), layer.biases)
        if layer.biases
        else None
        for layer in layers
    ]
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
        like=result,
    )
