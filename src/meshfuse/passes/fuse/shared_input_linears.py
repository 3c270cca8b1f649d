"""affine: linears that share an input become one launch.

    q = linear(x, Wq, bq);  k = linear(x, Wk, bk);  v = linear(x, Wv, bv)   ->   q, k, v = ...

The kernel reads each weight where it is and writes each result as a tensor of its own.
Near miss: linears so large that each fills the GPU, where cuBLAS is faster.
"""

from collections.abc import Hashable
from dataclasses import replace

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.recognise.spellings import Linear, as_add, as_linear
from meshfuse.graph.values import elements, fixed_size, same_shape, tensor
from meshfuse.ops.layer import MAX_DEPTH, kernel_wins
from meshfuse.ops.shared_input_linears import MAX_SHARED_INPUT_LINEARS, shared_input_linears
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context


def _kind(linear: Linear) -> Hashable:
    """A key that is equal for linears which one launch can compute."""
    result, shape = tensor(linear.node), tuple(map(fixed_size, tensor(linear.weight).shape))
    return (
        linear.x,
        shape,
        linear.transposed,
        linear.bias is None,
        result.dtype,
        result.requires_grad,
    )


def _with_its_bias(linear: Linear, effects: Effects) -> Linear:
    """For `x @ w + b`, the linear whose result is the sum."""
    user = sole_user(linear.node) if linear.bias is None else None
    terms = as_add(user, effects) if user else None
    if user is None or terms is None or not effects.same_mode(linear.node, user):
        return linear
    bias, result = terms[terms[0] is linear.node], tensor(linear.node)
    fits = same_shape(tensor(bias).shape, result.shape[-1:]) and tensor(bias).dtype == result.dtype
    return replace(linear, node=user, bias=bias) if fits and bias.op == "placeholder" else linear


def _family(node: Node, effects: Effects) -> dict[Node, Linear]:
    """The linears that can share a launch with `node`, in order, each under its matmul."""
    if (own := as_linear(node, effects)) is None:
        return {}
    if None in map(fixed_size, tensor(own.weight).shape):
        return {}
    kind, family = _kind(_with_its_bias(own, effects)), {}
    for user in sorted(own.x.users):
        if (linear := as_linear(user, effects)) and effects.same_mode(node, user):
            family[user] = _with_its_bias(linear, effects)
    alike = [(matmul, linear) for matmul, linear in family.items() if _kind(linear) == kind]
    return dict(alike[:MAX_SHARED_INPUT_LINEARS]) if len(alike) > 1 else {}


def _require_gain(linear: Linear, context: Context) -> None:
    node, dtype = linear.node, tensor(linear.node).dtype
    rows = likely_elements(node, slice(-1))
    depth, width = (elements(tensor(n).shape[-1:]) or 0 for n in (linear.x, node))
    counted = (
        min(depth, MAX_DEPTH) if rows <= profit.SHARED_INPUT_FEW_ROWS and depth % 8 == 0 else depth
    )
    is_brief = (
        dtype.itemsize == 2
        and depth <= MAX_DEPTH
        and rows * depth * width <= profit.MULTIPLIES_IN_A_LAUNCH
        and rows * (depth + width) + depth * width <= profit.ELEMENTS_IN_A_LAUNCH
    )
    spares_the_host = is_brief and not context.settings.cuda_graphs
    context.require_gain(
        kernel_wins([counted], width, dtype)
        and (rows * depth * width <= profit.SHARED_INPUT_MAX_MULTIPLIES or spares_the_host),
        f"cuBLAS is faster for linears of one input at {rows} x {depth} x {width} in {dtype}",
    )


def gains_by_sharing_input(node: Node, context: Context) -> bool:
    """Whether `affine` should leave this matmul and its bias for the merge below."""
    linear = _family(node, context.editor.effects).get(node)
    if linear is None or linear.node is node:
        return False
    try:
        _require_gain(linear, context)
    except Decline:
        return False
    return True


def merge_shared_input_linears(node: Node, context: Context) -> str | None:
    editor = context.editor
    matmuls = _family(node, editor.effects)
    if next(iter(matmuls), None) is not node:
        return None
    first, family = matmuls[node], list(matmuls.values())
    members, dtype = [linear.node for linear in family], tensor(node).dtype
    require_kernels(node, first.x)
    require_regular(*members)
    _require_gain(first, context)
    biases = [linear.bias for linear in family if linear.bias is not None]
    inputs = [first.x, *(linear.weight for linear in family), *biases]
    anchor = node if max(inputs) < node else editor.place({*matmuls, *members}, inputs)
    editor.check_movable(node, max(members), inputs)
    weights = [editor.emit_columns(anchor, linear, [])[0] for linear in family]
    values = [tensor(member) for member in members]
    results = editor.emit(
        anchor, shared_input_linears, first.x, weights, biases, dtype, like=values
    )
    editor.replace(*zip(members, editor.emit_items(anchor, results), strict=True))
    return f"merged {len(family)} linears of one input"
