"""What keeps a linear's backward right when it no longer reads a gathered, concatenated copy."""

from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.cublas import matmul
from meshfuse.ops.library import (
    as_rows,
    fused_operator,
    kernel_operator,
    with_shape,
    without_autocast,
)


@kernel_operator(
    "(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
    only_launches=False,
)
def opaque_copy(copy: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    copy.copy_(x)


@kernel_operator(
    "(Tensor x) -> Tensor", lambda x: x.new_empty_strided(x.shape, x.stride()), only_launches=False
)
def strided_copy(copy: Tensor, x: Tensor) -> None:
    """With the strides of `x`, also where its elements overlap."""
    span = [copy.untyped_storage().nbytes() // copy.itemsize]
    copy.as_strided(span, [1]).copy_(x.as_strided(span, [1]))


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Any:
        ctx.dtype = x.dtype
        return opaque_copy(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to(ctx.dtype), None


@fused_operator("(Tensor x, ScalarType dtype) -> Tensor")
def snapshot(x: Tensor, dtype: torch.dtype) -> Any:
    """A copy for backward to keep. Inductor would remove a `clone`, and keep `x` itself."""
    return _Snapshot.apply(x, dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, table: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.has_bias = bias is not None
        ctx.save_for_backward(table, weight)
        return matmul(table, weight.T, bias, layer=weight)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        table, weight = ctx.saved_tensors
        # A row that nothing gathers may hold NaN, as a masked node does, and 0 * NaN is NaN.
        finite = table.nan_to_num(0.0, 0.0, 0.0)
        return (
            matmul(grad, weight, layer=weight),
            matmul(grad.T, finite, layer=weight),
            grad.sum(0) if ctx.has_bias else None,
        )


@fused_operator("(Tensor table, Tensor weight, Tensor? bias=None) -> Tensor")
def project(table: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, for a table whose rows are about to be gathered."""
    rows = _Project.apply(as_rows(table), weight, bias)
    return with_shape(rows, [*table.shape[:-1], weight.shape[0]])
