"""`thin_linear`: a linear with few inputs as multiply-adds, for Inductor to fuse."""

from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.copies import opaque_copy
from meshfuse.ops.matrices import as_rows
from meshfuse.ops.registration import fused_operator, without_autocast


class _Thin(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        # Each row of the result reads all of the weight, so its columns are laid out densely.
        columns = opaque_copy(weight.T, weight.dtype).float()
        terms = [x[..., at, None].float() * column for at, column in enumerate(columns)]
        terms += [] if bias is None else [bias.float()]
        return sum(terms[1:], terms[0]).to(x.dtype).contiguous()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        rows = as_rows(grad)
        return grad @ weight, rows.T @ as_rows(x), rows.sum(0) if ctx.has_bias else None


@fused_operator("(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor")
def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Any:
    """`linear`, of operands that are rounded to `dtype` first. Backward is left to cuBLAS."""
    return _Thin.apply(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
