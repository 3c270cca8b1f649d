"""`linear(x[s] - x[r])` in half precision, from the nodes and as accurately as in eager.

Eager subtracts first, which for near neighbours is exact. Here the two terms are far larger than
their difference, so they are computed to float32's precision, and from centred rows. The weight's
gradient would cancel too, so it is still a product with the edges' differences, made in backward.
"""

import math
from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.cublas import matmul, unrounded_matmul
from meshfuse.ops.matrices import as_rows, with_shape
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast

_BFLOAT16_BITS = -(1 << 16)  # of a float32


def _centred(table: Tensor, dim: int) -> Tensor:
    """Each column less its least entry, where all its entries are within a factor of two.

    Those differences are exact. They rid a field such as pressure of its large constant part.
    """
    least, most = table.amin(dim, keepdim=True), table.amax(dim, keepdim=True)
    is_narrow = (most - least <= torch.minimum(least.abs(), most.abs())) & (most - least).isfinite()
    return table - torch.where(is_narrow, least, 0)


def _bfloat16_parts(table: Tensor) -> Tensor:
    """Three matrices side by side, whose sum is the float32 `table`.

    They are cut by a mask, because Inductor drops a cast to bfloat16 and back.
    """
    parts = []
    for _ in range(2):
        parts.append((table.view(torch.int32) & _BFLOAT16_BITS).view(torch.float32))
        table = table - parts[-1]
    return torch.cat([part.bfloat16() for part in (table, *reversed(parts))], 1)


class _ProjectCentred(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, table: Tensor, weight: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.shape, ctx.dtype, rows = table.shape, table.dtype, as_rows(_centred(table, dim))
        if rows.dtype == weight.dtype:
            return unrounded_matmul(rows, weight)
        return unrounded_matmul(_bfloat16_parts(rows), weight.repeat(1, 3))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        [weight] = ctx.saved_tensors
        rows = matmul(grad.to(weight.dtype), weight, layer=weight)
        return rows.view(ctx.shape).to(ctx.dtype), None, None


@fused_operator("(Tensor table, Tensor weight, int dim) -> Tensor")
def project_centred(table: Tensor, weight: Tensor, dim: int) -> Tensor:
    """`linear(table, weight)` in float32, less a row that is the same all along `dim`.

    `table` has the weight's dtype, or is float32 beside a weight in bfloat16. The weight gets no
    gradient from here: see `difference_term`.
    """
    rows = _ProjectCentred.apply(table, weight.detach(), dim)
    return with_shape(rows, [*table.shape[:-1], weight.shape[0]])


@kernel_operator(
    "(Tensor like, SymInt rows, SymInt width) -> Tensor",
    lambda like, rows, width: like.new_empty_strided((rows, width), (0, 1)),
    only_launches=False,
)
def repeated_zeros(zeros: Tensor, like: Tensor, rows: int, width: int) -> None:
    """One row of memory. Inductor would write out all rows of an `expand` that a kernel reads."""
    zeros[:1].zero_()


class _DifferenceTerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: int, dim: int, *saved: Tensor) -> Any:
        ctx.dim = dim
        ctx.save_for_backward(weight, *saved)
        return repeated_zeros(weight, rows, weight.shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, table, *indices = ctx.saved_tensors
        plus, minus = (table[(*[slice(None)] * ctx.dim, index)] for index in indices)
        differences = as_rows((plus - minus).to(weight.dtype))
        return matmul(grad.T, differences, layer=weight), *[None] * 5


@fused_operator("(Tensor table, Tensor weight, Tensor plus, Tensor minus, int dim) -> Tensor")
def difference_term(table: Tensor, weight: Tensor, plus: Tensor, minus: Tensor, dim: int) -> Tensor:
    """Zeros that give `weight` the gradient of `linear(table[plus] - table[minus], weight)`."""
    shape = [*table.shape[:dim], plus.numel(), *table.shape[dim + 1 : -1]]
    saved = table.detach(), plus.flatten(), minus.flatten()
    zeros = _DifferenceTerm.apply(weight, math.prod(shape), dim, *saved)
    return with_shape(zeros, [*shape, weight.shape[0]])
