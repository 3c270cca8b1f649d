"""The work on nodes that is left when a thin edge linear `e = a W^T` is folded out of a message.

    q . e  =  (q W) . a              `project_heads` makes q W, once for each node
    sum(p e)  =  sum(p a) W^T        `expand_heads` adds that to the sum of the other terms

Both hold for each head, with that head's rows of W. The weight is [heads, size, depth].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.ops.matrices import optional_rows
from meshfuse.ops.registration import kernel_operator


def _allocate(
    weight: Tensor,
    wide: Tensor | None,
    thin: Tensor | None,
    addend: Tensor | None,
    projects: bool,
    sums: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    heads, _, depth = weight.shape
    projected = None
    if projects and wide is not None:
        projected = wide.new_empty((wide.shape[0], heads * depth), dtype=torch.float32)
    expanded = None if addend is None else addend.new_empty(addend.shape)
    return projected, expanded, weight.new_empty(weight.shape) if sums else None


@kernel_operator(
    "(Tensor weight, Tensor? wide, Tensor? thin, Tensor? addend, bool projects, bool sums)"
    " -> (Tensor?, Tensor?, Tensor?)",
    _allocate,
)
def head_matmuls(
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
    weight: Tensor,
    wide: Tensor | None,
    thin: Tensor | None,
    addend: Tensor | None,
    projects: bool,
    sums: bool,
) -> None:
    """`wide W` if it `projects`, `addend + thin W^T` if given one, `wide^T thin` if it `sums`."""
    from meshfuse.kernels.graph.heads import multiply_heads

    thin = None if thin is None else thin.contiguous()
    multiply_heads(weight.contiguous(), optional_rows(wide), thin, optional_rows(addend), outputs)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(wide, weight)
        return wide.view_as(wide), head_matmuls(weight, wide, None, None, True, False)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_wide: Tensor, grad_thin: Tensor) -> Any:
        (wide, weight), (to_wide, to_weight) = ctx.saved_tensors, ctx.needs_input_grad
        operands = wide if to_weight else None, grad_thin, grad_wide if to_wide else None
        return head_matmuls(weight, *operands, False, to_weight)[1:]


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, addend: Tensor, thin: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(thin, weight)
        return head_matmuls(weight, None, thin, addend, False, False)[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (thin, weight), (_, to_thin, to_weight) = ctx.saved_tensors, ctx.needs_input_grad
        if not (to_thin or to_weight):
            return grad, None, None
        thin = thin if to_weight else None
        grad_thin, _, grad_weight = head_matmuls(weight, grad, thin, None, to_thin, to_weight)
        return grad, grad_thin, grad_weight


def project_heads(wide: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`wide` again, and `wide W`. Read the first in place of `wide`: backward then adds the two
    gradients as it multiplies, instead of in a pass of their own."""
    results: tuple[Tensor, Tensor] = _Project.apply(wide, weight)
    return results


def expand_heads(addend: Tensor, thin: Tensor, weight: Tensor) -> Tensor:
    expanded: Tensor = _Expand.apply(addend, thin, weight)
    return expanded
