"""LayerNorm or RMSNorm, with the residual added after it and the segment sum that follows.

    m = norm(x) * weight + bias,   out = m + residual,   sums = segment_sum(m or out)

Backward keeps x and two floats a row.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.ops.library import (
    as_rows,
    dense_rows,
    fused_operator,
    kernel_operator,
    optional_rows,
    with_shape,
)
from meshfuse.ops.plan import Plan

_Outputs = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_Gradients = tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]


def _allocate_forward(
    x: Tensor,
    out_dtype: torch.dtype | None,
    copy_dtype: torch.dtype | None,
    sums_dtype: torch.dtype | None,
    keep_statistics: bool,
    segments: int,
    *_: Any,
) -> _Outputs:
    rows, width = x.shape
    return (
        None if out_dtype is None else x.new_empty((rows, width), dtype=out_dtype),
        None if copy_dtype is None else x.new_empty((rows, width), dtype=copy_dtype),
        None if sums_dtype is None else x.new_empty((segments, width), dtype=sums_dtype),
        x.new_empty((rows, 2), dtype=torch.float32) if keep_statistics else None,
    )


@kernel_operator(
    "(Tensor x, ScalarType? out_dtype, ScalarType? copy_dtype, ScalarType? sums_dtype,"
    " bool keep_statistics, SymInt segments, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? order, Tensor? items, float eps, bool centre, bool sum_residual, bool mean)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_forward,
)
def norm_forward(
    outputs: _Outputs,
    x: Tensor,
    out_dtype: torch.dtype | None,
    copy_dtype: torch.dtype | None,
    sums_dtype: torch.dtype | None,
    keep_statistics: bool,
    segments: int,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    order: Tensor | None,
    items: Tensor | None,
    eps: float,
    centre: bool,
    sum_residual: bool,
    mean: bool,
) -> None:
    """Outputs: out, a copy of it in a second dtype, the sums, and each row's mean and 1 / std."""
    from meshfuse.kernels import norm

    out, copy, sums, statistics = outputs
    plan = (None, None) if sums is None else (order, items)
    operands = (optional_rows(weight), optional_rows(bias), optional_rows(residual), *plan)
    norm.norm(
        dense_rows(x), *operands, out, copy, statistics, sums, eps, centre, sum_residual, mean
    )


def _allocate_backward(
    x: Tensor,
    total_dtype: torch.dtype | None,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    *_: Any,
) -> _Gradients:
    rows, width = x.shape
    return (
        x.new_empty((rows, width)),
        None if total_dtype is None else x.new_empty((rows, width), dtype=total_dtype),
        x.new_empty(width, dtype=weight_dtype),
        x.new_empty(width, dtype=bias_dtype),
        x.new_empty(width),
    )


@kernel_operator(
    "(Tensor x, ScalarType? total_dtype, ScalarType weight_dtype, ScalarType bias_dtype,"
    " Tensor? grad_out, Tensor? grad_sums, Tensor? index, Tensor statistics, Tensor? weight,"
    " bool centre) -> (Tensor, Tensor?, Tensor, Tensor, Tensor)",
    _allocate_backward,
)
def norm_backward(
    outputs: _Gradients,
    x: Tensor,
    total_dtype: torch.dtype | None,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype,
    grad_out: Tensor | None,
    grad_sums: Tensor | None,
    index: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    centre: bool,
) -> None:
    """Outputs: x's gradient, `grad_out + grad_sums[index]`, and three vectors.

    Those are the gradients of the weight, of the bias, and of a bias that was added to x.
    """
    from meshfuse.kernels import norm

    grads = (optional_rows(grad_out), optional_rows(grad_sums), index)
    kept = (dense_rows(x), statistics.contiguous(), optional_rows(weight))
    norm.norm_backward(*grads, *kept, *outputs[:2], outputs[2:], centre)


@dataclass(frozen=True)
class _Settings:
    eps: float
    centre: bool
    sum_residual: bool
    mean: bool
    segments: int
    out_dtype: torch.dtype
    sums_dtype: torch.dtype | None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        how: _Settings,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        *plan: Tensor,
    ) -> Any:
        wanted = (how.out_dtype, None, how.sums_dtype, True, how.segments)
        operands = (weight, bias, residual, *(plan[1:] or (None, None)))
        flags = (how.centre, how.sum_residual, how.mean)
        out, _, sums, statistics = norm_forward(x, *wanted, *operands, how.eps, *flags)
        ctx.how = how
        ctx.dtypes = [
            None if tensor is None else tensor.dtype for tensor in (weight, bias, residual)
        ]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, statistics, weight, *plan)
        return out, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_sums: Tensor | None) -> Any:
        how: _Settings = ctx.how
        x, statistics, weight, *plan = ctx.saved_tensors
        index = None
        if grad_sums is not None:
            index = plan[0]
            if how.mean:
                grad_sums = grad_sums.float() / Plan(*plan).counts(how.segments)
        total_dtype = ctx.dtypes[2] if how.sum_residual and grad_sums is not None else None
        dtypes = (total_dtype, *(dtype or x.dtype for dtype in ctx.dtypes[:2]))
        grad_x, grad_total, grad_weight, grad_bias, _ = norm_backward(
            x, *dtypes, grad_out, grad_sums, index, statistics, weight, how.centre
        )
        grads = (grad_weight, grad_bias, grad_out if total_dtype is None else grad_total)
        return (
            None,
            grad_x,
            *(
                None if dtype is None or grad is None else grad.to(dtype)
                for grad, dtype in zip(grads, ctx.dtypes, strict=True)
            ),
            *[None] * len(plan),
        )


@fused_operator(
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centre, Tensor? residual,"
    " ScalarType out_dtype, Tensor[] plan, SymInt[] sums_shape, ScalarType? sums_dtype,"
    " bool sum_residual, bool mean) -> Tensor[]"
)
def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    plan: list[Tensor],
    sums_shape: list[int],
    sums_dtype: torch.dtype | None,
    sum_residual: bool,
    mean: bool,
) -> list[Tensor]:
    """[out], or with a plan [out, sums]. `centre` makes it LayerNorm, not RMSNorm."""
    segments = math.prod(sums_shape[:-1])
    how = _Settings(eps, centre, sum_residual, mean, segments, out_dtype, sums_dtype)
    skipped = None if residual is None else as_rows(residual)
    out, sums = _Norm.apply(how, as_rows(x), weight, bias, skipped, *plan)
    return [with_shape(out, list(x.shape))] + ([with_shape(sums, sums_shape)] if plan else [])
