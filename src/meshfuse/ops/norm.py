"""LayerNorm or RMSNorm, with the adds on either side of it and the segment sum that follows.

    pre = x + addend,   m = norm(pre) * weight + bias,   out = m + residual,   sums = sum(m or out)

Backward keeps pre and two floats a row. x, pre and the weight keep their shapes all the way to the
kernel: Inductor's views have no version counter, so a later write would pass unnoticed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse import internals
from meshfuse.ops.matrices import as_rows, dense_rows, optional_rows, with_shape
from meshfuse.ops.plan import Plan
from meshfuse.ops.registration import fused_operator, kernel_operator

_Optionals = tuple[Tensor | None, ...]


def _empty(like: Tensor, dtype: torch.dtype | None, *shape: int) -> Tensor | None:
    return None if dtype is None else like.new_empty(shape, dtype=dtype)


def as_matrix(tensor: Tensor, axes: int) -> Tensor:
    """[..., the normalised axes] as [rows, width]."""
    return as_rows(tensor.flatten(-axes))


def _rows_and_width(x: Tensor, axes: int) -> tuple[int, int]:
    return math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])


def _vector(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense_rows(tensor.flatten())


def _allocate_forward(x: Tensor, *arguments: Any) -> _Optionals:
    rows, width = _rows_and_width(x, arguments[-1])
    out, copy, sums, statistics, pre, segments = arguments[:6]
    return (
        _empty(x, out, rows, width),
        _empty(x, copy, rows, width),
        _empty(x, sums, segments, width),
        _empty(x, statistics, rows, 2),
        _empty(x, pre, *x.shape),
    )


# In both operators, argument n + 1 is the dtype of output n, or None if that is not wanted.
# `Outputs` and `Gradients`, beside the kernels, say what each output is.
@kernel_operator(
    "(Tensor x, ScalarType? out, ScalarType? copy, ScalarType? sums, ScalarType? statistics,"
    " ScalarType? pre, SymInt segments, Tensor? addend, Tensor? weight, Tensor? bias,"
    " Tensor? residual, Tensor? order, Tensor? items, float eps, bool centre, bool sum_residual,"
    " bool mean, int axes) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_forward,
)
def norm_forward(outputs: _Optionals, x: Tensor, *arguments: Any) -> None:
    from meshfuse.kernels.norm.forward import Outputs, norm

    addend, weight, bias, residual, order, items, eps, centre, sum_residual, mean = arguments[6:-1]
    wanted, axes = Outputs(*outputs), arguments[-1]
    norm(
        wanted,
        dense_rows(as_matrix(x, axes)),
        eps,
        centre,
        addend=optional_rows(addend),
        weight=_vector(weight),
        bias=_vector(bias),
        residual=optional_rows(residual),
        order=None if wanted.sums is None else order,
        items=None if wanted.sums is None else items,
        sum_residual=sum_residual,
        mean=mean,
    )


def _allocate_backward(x: Tensor, *arguments: Any) -> _Optionals:
    rows, width = _rows_and_width(x, arguments[-1])
    matrices = (_empty(x, dtype, rows, width) for dtype in arguments[:3])
    return (*matrices, *(_empty(x, dtype, width) for dtype in arguments[3:6]))


@kernel_operator(
    "(Tensor x, ScalarType? of_x, ScalarType? copy, ScalarType? total, ScalarType? of_weight,"
    " ScalarType? of_bias, ScalarType? x_sum, Tensor? grad_out, Tensor? grad_sums, Tensor? index,"
    " Tensor? grad_pre, Tensor statistics, Tensor? weight, bool centre, int axes)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_backward,
)
def norm_backward(outputs: _Optionals, x: Tensor, *arguments: Any) -> None:
    from meshfuse.kernels.norm import backward as kernel

    grad_out, grad_sums, index, grad_pre, statistics, weight, centre, axes = arguments[6:]
    kernel.norm_backward(
        kernel.Gradients(*outputs),
        dense_rows(as_matrix(x, axes)),
        statistics.contiguous(),
        centre,
        weight=_vector(weight),
        grad_out=optional_rows(grad_out),
        grad_sums=optional_rows(grad_sums),
        index=index,
        grad_pre=optional_rows(grad_pre),
    )


@dataclass(frozen=True)
class _Settings:
    axes: int
    eps: float
    centre: bool
    sum_residual: bool
    mean: bool
    segments: int
    out_dtype: torch.dtype
    sums_dtype: torch.dtype | None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: _Settings, *tensors: Any) -> Any:
        x, addend, weight, bias, residual, *plan = tensors
        pre_dtype = None if addend is None else torch.promote_types(x.dtype, addend.dtype)
        wanted = (how.out_dtype, None, how.sums_dtype, torch.float32, pre_dtype, how.segments)
        operands = (addend, weight, bias, residual, *(plan[1:] or (None, None)))
        flags = (how.centre, how.sum_residual, how.mean, how.axes)
        out, _, sums, statistics, pre = norm_forward(x, *wanted, *operands, how.eps, *flags)
        ctx.how = how
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors[:5]]
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in tensors[:5]]
        ctx.set_materialize_grads(False)
        if pre is not None and not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(pre)
        ctx.save_for_backward(x if pre is None else pre, statistics, weight, *plan)
        return out, sums, pre

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        how: _Settings = ctx.how
        grad_out, grad_sums, grad_pre = incoming
        pre, statistics, weight, *plan = ctx.saved_tensors
        of_x, of_addend, of_weight, of_bias, of_residual = ctx.dtypes
        grad_pre = None if grad_pre is None else as_matrix(grad_pre, how.axes)
        if grad_out is None and grad_sums is None:
            grads = shaped([grad_pre, grad_pre, None, None, None], ctx.shapes)
            return None, *grads, *[None] * len(plan)
        index = None
        if grad_sums is not None:
            index = plan[0]
            if how.mean:
                grad_sums = grad_sums.float() / Plan(*plan).counts(how.segments)
        of_total = of_residual if how.sum_residual and grad_sums is not None else None
        wanted = (
            of_x,
            None if of_addend == of_x else of_addend,
            of_total,
            of_weight,
            of_bias,
            None,
        )
        operands = (grad_out, grad_sums, index, grad_pre, statistics, weight, how.centre, how.axes)
        grad_x, copy, grad_total, *of_vectors, _ = norm_backward(pre, *wanted, *operands)
        grad_addend = grad_x if of_addend == of_x else copy
        grad_residual = grad_out if of_total is None else grad_total
        grads = shaped([grad_x, grad_addend, *of_vectors, grad_residual], ctx.shapes)
        return None, *grads, *[None] * len(plan)


def shaped(grads: Sequence[Tensor | None], shapes: Sequence[Any]) -> list[Tensor | None]:
    """Each in the shape of its operand; None where there is no operand."""
    return [
        None if grad is None or shape is None else reshaped(grad, shape)
        for grad, shape in zip(grads, shapes, strict=True)
    ]


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` itself, and no view, if it has that shape."""
    is_same = tensor.ndim == len(shape) and all(
        internals.known_true(a == b) for a, b in zip(tensor.shape, shape, strict=True)
    )
    return tensor if is_same else tensor.reshape(shape)


@fused_operator(
    "(Tensor x, Tensor? addend, int axes, Tensor? weight, Tensor? bias, float eps, bool centre,"
    " Tensor? residual, ScalarType out_dtype, Tensor[] plan, SymInt[] sums_shape,"
    " ScalarType? sums_dtype, bool sum_residual, bool mean) -> Tensor[]"
)
def norm(
    x: Tensor,
    addend: Tensor | None,
    axes: int,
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
    """With an addend pre, then out, and with a plan the sums. `centre` makes it LayerNorm."""
    segments = math.prod(sums_shape[:-1])
    how = _Settings(axes, eps, centre, sum_residual, mean, segments, out_dtype, sums_dtype)
    added, skipped = (None if t is None else as_matrix(t, axes) for t in (addend, residual))
    out, sums, pre = _Norm.apply(how, x, added, weight, bias, skipped, *plan)
    results = [*([] if pre is None else [pre]), reshaped(out, x.shape)]
    return results + ([with_shape(sums, sums_shape)] if plan else [])
