"""matmul_norm: a wide MLP's last linear computes the norm after it, and the residual.

    y = addmm(b, h, W);  out = norm(y) + x   ->   out = matmul_norm(h, W, b, ...)

`y` is then never read, and is written only if something else needs it, such as backward.
Near miss: a norm that also sums segments, which takes its rows in another order.
"""

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.traced import emit
from meshfuse.graph.values import fixed_size, tensor
from meshfuse.kernels.runtime.limits import (
    has_known_gluon,
    interpreting,
    is_hopper_gpu,
    why_no_kernels,
)
from meshfuse.ops.matmul_norm import Operands, matmul_norm
from meshfuse.ops.norm import ForwardDtypes, norm_forward
from meshfuse.passes import profit
from meshfuse.passes.after_autograd.edits import (
    VIEWS,
    calls,
    emit_output,
    is_plain_norm,
    without_views,
)
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten


def _has_kernel(x: Tensor) -> bool:
    """The interpreter has no Gluon, but it runs the operator's other way."""
    if x.itemsize != 2 or why_no_kernels(x.device, x.dtype):
        return False
    return interpreting() or (is_hopper_gpu(x.device) and has_known_gluon())


def _as_linear(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The two matrices and the bias, if the kernel gains on them."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *added, x, right = (argument for argument in node.args if isinstance(argument, Node))
    depth, width = (fixed_size(size) or 0 for size in tensor(right).shape)
    is_taken = (
        all([*map(fixed_size, tensor(bias).shape)] == [width] for bias in added)
        and depth in profit.MATMUL_NORM_DEPTHS
        and width in profit.MATMUL_NORM_WIDTHS
        and likely_elements(node) >= profit.MATMUL_NORM_MIN_ELEMENTS
        and _has_kernel(tensor(x))
    )
    return (x, right, next(iter(added), None)) if is_taken else None


def _absorb(norm: Node) -> bool:
    given = arguments_of(norm)
    dtypes = ForwardDtypes(*(given[name] for name in ForwardDtypes._fields))
    if not is_plain_norm(given) or given["addend"] is not None:
        return False
    product = without_views(given["x"])
    if dtypes.sums or not (dtypes.out or dtypes.copy) or not (linear := _as_linear(product)):
        return False
    if fixed_size(tensor(given["x"]).shape[-1]) != fixed_size(tensor(product).shape[1]):
        return False
    forms = [given["x"]]  # of the product, from the norm's back to itself
    while forms[-1].target in VIEWS:
        forms.append(forms[-1].all_input_nodes[0])
    readers = {user for form in forms for user in form.users} - {norm, *forms}
    x, right, bias = linear
    names = "weight", "bias", "residual", "eps", "centre"
    operands = Operands(bias, *(given[name] for name in names))
    if any(reader < norm for reader in readers) or any(form in operands for form in forms):
        return False
    if readers and operands.residual and tensor(operands.residual).dtype == torch.float32:
        return False  # which gains nothing

    dtypes = dtypes._replace(pre=tensor(product).dtype if readers else None)
    call = emit(norm, matmul_norm, x, right, *dtypes, *operands)
    norm.replace_all_uses_with(call)
    if readers:
        product.replace_all_uses_with(emit_output(norm, call, "pre"))
        for view in reversed(forms[:-1]):
            norm.prepend(view)
    for node in (norm, *forms):
        if not node.users:
            node.graph.erase_node(node)
    return True


def absorb_norms(context: TracedContext) -> None:
    for norm in calls(context.module.graph, norm_forward):
        if _absorb(norm):
            context.note(norm, "the matmul before a norm computes it too")
