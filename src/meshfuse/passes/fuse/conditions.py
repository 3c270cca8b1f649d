"""norm: a scale or an offset that each row gets from a few numbers is computed where it is read.

    norm(x) * (1 + linear(c, w)) + linear(c, v)   ->   the same, with linear(c, w) = sum of c_i w_i

Inductor then fuses both linears with the norm and its neighbours, so neither result is written to
memory or kept for backward. Near miss: a condition so wide that a matmul is faster.
"""

from torch.fx import Node

from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.norms import is_result_of_norm
from meshfuse.graph.recognise.spellings import as_add, as_linear, as_shift, functional
from meshfuse.graph.values import elements, is_tensor, same_shape, tensor
from meshfuse.ops.thin_linear import thin_linear
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context


def _is_scaled_norm(node: Node, effects: Effects) -> bool:
    """Whether `node` is a norm's result, alone or times something."""
    factors = node.all_input_nodes if functional(node, effects, "mul") else []
    return any(is_tensor(each) and is_result_of_norm(each, effects) for each in (node, *factors))


def _conditions_norm(node: Node, effects: Effects) -> bool:
    """Whether `node` only scales or offsets norms of its own shape, perhaps after `1 +`."""

    def meets_norm(user: Node) -> bool:
        if as_shift(user, effects):
            return _conditions_norm(user, effects)
        is_affine = as_add(user, effects) or functional(user, effects, "mul")
        others = (each for each in user.all_input_nodes if each is not node)
        is_whole = is_affine and same_shape(tensor(user).shape, tensor(node).shape)
        return bool(is_whole) and any(_is_scaled_norm(each, effects) for each in others)

    return bool(node.users) and all(map(meets_norm, node.users))


def inline_condition(node: Node, context: Context) -> str | None:
    editor, linear = context.editor, as_linear(node, context.editor.effects)
    depth = linear and elements(tensor(linear.x).shape[-1:])
    if not linear or not depth or depth > profit.CONDITION_NEAR_DEPTH:
        return None
    if not _conditions_norm(node, editor.effects):
        return None
    require_kernels(node)
    require_regular(node)
    context.require_gain(
        depth <= profit.CONDITION_MAX_DEPTH,
        f"a matmul is faster for a condition of {depth} numbers",
    )
    context.require_large(node, profit.MIN_BYTES)
    int(tensor(linear.x).shape[-1])  # guards on the depth, which is written out
    [weight] = editor.emit_columns(node, linear, [])
    given = linear.x, weight, linear.bias, tensor(node).dtype
    editor.replace((node, editor.emit(node, thin_linear, *given, like=tensor(node))))
    return "computes each row's scale or offset where the norm reads it"
