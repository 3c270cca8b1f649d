"""The terms of a split linear, none of which is rounded before they are summed.

A linear rounds its result once. Its terms can be far larger than that result, as where a layer
takes the difference of two neighbours, so in half precision they are kept in float32.
"""

from typing import Any

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.cublas import matmul, unrounded_matmul
from meshfuse.ops.matrices import as_rows, dense_rows, with_shape
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast


@fused_operator("(Tensor index, SymInt size) -> Tensor")
def gathered_rows(index: Tensor, size: int) -> Tensor:
    """Whether `index` holds each of the `size` rows. The gather itself refuses a bad entry."""
    rows = index.new_zeros(size, dtype=torch.bool)
    return rows.scatter(0, index.flatten().long().remainder(size), True) if size else rows


@kernel_operator(
    "(Tensor product, Tensor grad, Tensor table, Tensor gathered, SymInt segments) -> Tensor",
    lambda product, *_: product.new_empty(product.shape),
)
def without_ungathered(
    out: Tensor, product: Tensor, grad: Tensor, table: Tensor, gathered: Tensor, segments: int
) -> None:
    """`product`, which is `grad.T @ table`, as if the rows that nothing gathers were zero.

    `gathered` is a mask of the rows, or the items of a plan with that many `segments`.
    """
    from meshfuse.kernels.matmul.ungathered import leave_out_ungathered

    rows = dense_rows(grad), dense_rows(table)
    leave_out_ungathered(product.contiguous(), *rows, gathered.contiguous(), segments, out)


def _of_weight(grad: Tensor, table: Tensor, weight: Tensor, is_gathered: Tensor | None) -> Any:
    """A row that nothing gathers may hold NaN, as a masked node does, and 0 * NaN is NaN.

    The other rows keep theirs: `GradScaler` finds an overflow by it.
    """
    if is_gathered is None:
        return matmul(grad.T, table, layer=weight)
    if why_no_kernels(table.device, table.dtype):
        return matmul(grad.T, torch.where(is_gathered, table, 0), layer=weight)
    return without_ungathered(matmul(grad.T, table, layer=weight), grad, table, is_gathered, 0)


class _Project(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, table: Tensor, weight: Tensor, is_gathered: Tensor | None) -> Tensor:
        ctx.save_for_backward(table, weight, is_gathered)
        return unrounded_matmul(table, weight)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        table, weight, is_gathered = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return (
            matmul(grad, weight, layer=weight),
            _of_weight(grad, table, weight, is_gathered),
            None,
        )


@fused_operator("(Tensor table, Tensor weight, Tensor? is_gathered, int dim) -> Tensor")
def project(table: Tensor, weight: Tensor, is_gathered: Tensor | None, dim: int) -> Tensor:
    """`linear(table, weight)` in float32 or better, of which the rows along `dim` are gathered.

    `is_gathered` comes from `gathered_rows`. Only the weight's gradient needs it.
    """
    if is_gathered is not None:
        line = is_gathered.view(-1, *[1] * (table.ndim - dim - 1))
        is_gathered = as_rows(line.expand(*table.shape[:-1], 1))
    rows = _Project.apply(as_rows(table), weight, is_gathered)
    return with_shape(rows, [*table.shape[:-1], weight.shape[0]])
