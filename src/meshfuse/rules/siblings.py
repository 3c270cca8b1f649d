"""affine, for siblings: linears of one input become one product.

    q = linear(x, Wq, bq);  k = linear(x, Wk, bk);  v = linear(x, Wv, bv)   ->   q, k, v = ...

The kernel reads each weight where it is and writes each result as a tensor of its own.
Near miss: linears so large that each fills the GPU, where cuBLAS is faster.
"""

from collections.abc import Hashable

from torch.fx import Node

from meshfuse.graph.spellings import Linear, as_linear
from meshfuse.graph.values import elements, fixed_size, tensor
from meshfuse.ops.product import MAX_DEPTH, kernel_wins
from meshfuse.ops.siblings import MAX_SIBLINGS, siblings
from meshfuse.rules.context import Context, require_kernels, require_regular

MAX_MULTIPLIES = 1 << 30  # of each
FEW_ROWS = 64  # with which reading the weights is all the time, at any depth


def _kind(linear: Linear) -> Hashable:
    """What siblings have in common."""
    result, shape = tensor(linear.node), tuple(map(fixed_size, tensor(linear.weight).shape))
    return (
        linear.x,
        shape,
        linear.transposed,
        linear.bias is None,
        result.dtype,
        result.requires_grad,
    )


def merge_siblings(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    if (first := as_linear(node, effects)) is None:
        return None
    if None in map(fixed_size, tensor(first.weight).shape):
        return None
    linears = (as_linear(user, effects) for user in sorted(first.x.users))
    family = [
        linear
        for linear in linears
        if linear and _kind(linear) == _kind(first) and effects.same_mode(node, linear.node)
    ][:MAX_SIBLINGS]
    if len(family) < 2 or family[0].node is not node:
        return None
    members, dtype = [linear.node for linear in family], tensor(node).dtype
    require_kernels(node, first.x)
    require_regular(*members)
    rows = elements(tensor(node).shape[:-1]) or 0
    depth, width = (elements(tensor(n).shape[-1:]) or 0 for n in (first.x, node))
    counted = min(depth, MAX_DEPTH) if rows <= FEW_ROWS and depth % 8 == 0 else depth
    context.require_gain(
        kernel_wins([counted], width, dtype) and rows * depth * width <= MAX_MULTIPLIES,
        f"cuBLAS is faster for sibling linears of {rows} x {depth} x {width} in {dtype}",
    )
    biases = [linear.bias for linear in family if linear.bias is not None]
    inputs = [first.x, *(linear.weight for linear in family), *biases]
    anchor = node if max(inputs) < node else editor.place(members, inputs)
    editor.check_movable(node, members[-1], inputs)
    weights = [editor.emit_columns(anchor, linear, [])[0] for linear in family]
    values = [tensor(member) for member in members]
    results = editor.emit(anchor, siblings, first.x, weights, biases, dtype, like=values)
    editor.replace(*zip(members, editor.emit_items(anchor, results), strict=True))
    return f"merged {len(family)} sibling linears"
