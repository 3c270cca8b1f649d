"""LayerNorm or RMSNorm, with the adds on either side of it and the segment sum that follows.

    pre = x + addend,   m = norm(pre) * weight + bias,   out = m + residual,   sums = sum(m or out)

The members of an ensemble, along x's first axes, may each have a weight and a bias of their own.
Backward keeps pre and two floats a row. x, pre and the weight keep their shapes all the way to the
kernel: Inductor's views have no version counter, so a later write would pass unnoticed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse import internals
from meshfuse.ops.matrices import as_rows, dense_rows, optional_rows, with_shape
from meshfuse.ops.plan import Plan
from meshfuse.ops.registration import fused_operator, in_groups, kernel_operator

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


class ForwardDtypes(NamedTuple):
    """The dtype of each output of `norm_forward`, or None if it is not wanted."""

    out: torch.dtype | None = None
    copy: torch.dtype | None = None  # of out, in a second dtype
    sums: torch.dtype | None = None
    statistics: torch.dtype | None = None  # [rows, 2]: the mean and 1 / std
    pre: torch.dtype | None = None


class ForwardOperands(NamedTuple):
    addend: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    order: Tensor | None = None  # this and `items` are of the sum's `Plan`
    items: Tensor | None = None


class Formula(NamedTuple):
    axes: int  # how many of the last axes are normalised
    eps: float
    centre: bool  # LayerNorm subtracts the mean, and RMSNorm does not
    segments: int = 0
    sum_residual: bool = False  # whether the sum is of out, and not of m
    mean: bool = False
    members: int = 1


_FORWARD = ForwardDtypes, ForwardOperands, Formula


def _allocate_forward(x: Tensor, *arguments: Any) -> _Optionals:
    dtypes, _, formula = in_groups(arguments, *_FORWARD)
    rows, width = _rows_and_width(x, formula.axes)
    return (
        _empty(x, dtypes.out, rows, width),
        _empty(x, dtypes.copy, rows, width),
        _empty(x, dtypes.sums, formula.segments, width),
        _empty(x, dtypes.statistics, rows, 2),
        _empty(x, dtypes.pre, *x.shape),
    )


@kernel_operator(
    "(Tensor x, ScalarType? out, ScalarType? copy, ScalarType? sums, ScalarType? statistics,"
    " ScalarType? pre, Tensor? addend, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? order, Tensor? items, int axes, float eps, bool centre, SymInt segments,"
    " bool sum_residual, bool mean, SymInt members)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_forward,
)
def norm_forward(outputs: _Optionals, x: Tensor, *arguments: Any) -> None:
    """Called as `norm_forward(x, *ForwardDtypes, *ForwardOperands, *Formula)`."""
    from meshfuse.kernels.norm.forward import Outputs, norm

    _, operands, formula = in_groups(arguments, *_FORWARD)
    wanted = Outputs(*outputs)
    norm(
        wanted,
        dense_rows(as_matrix(x, formula.axes)),
        formula.eps,
        formula.centre,
        addend=optional_rows(operands.addend),
        weight=_vector(operands.weight),
        bias=_vector(operands.bias),
        residual=optional_rows(operands.residual),
        order=None if wanted.sums is None else operands.order,
        items=None if wanted.sums is None else operands.items,
        sum_residual=formula.sum_residual,
        mean=formula.mean,
        members=formula.members,
    )


class BackwardDtypes(NamedTuple):
    """The dtype of each gradient that `norm_backward` gives, or None if it is not wanted."""

    of_x: torch.dtype | None = None
    copy: torch.dtype | None = None  # of x's, in a second dtype
    total: torch.dtype | None = None  # grad_out + grad_sums[segment]
    of_weight: torch.dtype | None = None
    of_bias: torch.dtype | None = None
    x_sum: torch.dtype | None = None  # the column sums of x's: the gradient of a bias added to x


class Incoming(NamedTuple):
    """The gradients of forward's results."""

    grad_out: Tensor | None = None
    grad_sums: Tensor | None = None
    segment: Tensor | None = None  # of each row, to gather `grad_sums` by
    grad_pre: Tensor | None = None


class Saved(NamedTuple):
    statistics: Tensor
    weight: Tensor | None
    centre: bool
    axes: int
    members: int = 1


_BACKWARD = BackwardDtypes, Incoming, Saved


def _allocate_backward(x: Tensor, *arguments: Any) -> _Optionals:
    dtypes, _, saved = in_groups(arguments, *_BACKWARD)
    rows, width = _rows_and_width(x, saved.axes)
    matrices = (_empty(x, dtype, rows, width) for dtype in (dtypes.of_x, dtypes.copy, dtypes.total))
    summed = dtypes.of_weight, dtypes.of_bias, dtypes.x_sum
    vectors = (_empty(x, dtype, saved.members * width) for dtype in summed)
    return (*matrices, *vectors)


@kernel_operator(
    "(Tensor x, ScalarType? of_x, ScalarType? copy, ScalarType? total, ScalarType? of_weight,"
    " ScalarType? of_bias, ScalarType? x_sum, Tensor? grad_out, Tensor? grad_sums, Tensor? segment,"
    " Tensor? grad_pre, Tensor statistics, Tensor? weight, bool centre, int axes, SymInt members)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_backward,
)
def norm_backward(outputs: _Optionals, x: Tensor, *arguments: Any) -> None:
    """Called as `norm_backward(x, *BackwardDtypes, *Incoming, *Saved)`."""
    from meshfuse.kernels.norm import backward

    _, incoming, saved = in_groups(arguments, *_BACKWARD)
    backward.norm_backward(
        backward.Gradients(*outputs),
        dense_rows(as_matrix(x, saved.axes)),
        saved.statistics.contiguous(),
        saved.centre,
        weight=_vector(saved.weight),
        grad_out=optional_rows(incoming.grad_out),
        grad_sums=optional_rows(incoming.grad_sums),
        index=incoming.segment,
        grad_pre=optional_rows(incoming.grad_pre),
        members=saved.members,
    )


@dataclass(frozen=True)
class _Settings:
    formula: Formula
    out_dtype: torch.dtype
    sums_dtype: torch.dtype | None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: _Settings, *tensors: Any) -> Any:
        x, addend, weight, bias, residual, *plan = tensors
        pre_dtype = None if addend is None else torch.promote_types(x.dtype, addend.dtype)
        dtypes = ForwardDtypes(
            out=how.out_dtype, sums=how.sums_dtype, statistics=torch.float32, pre=pre_dtype
        )
        _, order, items = plan or (None, None, None)
        operands = ForwardOperands(addend, weight, bias, residual, order, items)
        out, _, sums, statistics, pre = norm_forward(x, *dtypes, *operands, *how.formula)
        ctx.formula = how.formula
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors[:5]]
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in tensors[:5]]
        ctx.set_materialize_grads(False)
        if pre is not None and not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(pre)
        ctx.save_for_backward(x if pre is None else pre, statistics, weight, *plan)
        return out, sums, pre

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads_in: Tensor | None) -> Any:
        formula: Formula = ctx.formula
        grad_out, grad_sums, grad_pre = grads_in
        pre, statistics, weight, *plan = ctx.saved_tensors
        of_x, of_addend, of_weight, of_bias, of_residual = ctx.dtypes
        grad_pre = None if grad_pre is None else as_matrix(grad_pre, formula.axes)
        if grad_out is None and grad_sums is None:
            grads = shaped([grad_pre, grad_pre, None, None, None], ctx.shapes)
            return None, *grads, *[None] * len(plan)
        segment = None
        if grad_sums is not None:
            segment = Plan(*plan).index
            if formula.mean:
                grad_sums = grad_sums.float() / Plan(*plan).counts(formula.segments)
        dtypes = BackwardDtypes(
            of_x=of_x,
            copy=None if of_addend == of_x else of_addend,
            total=of_residual if formula.sum_residual and grad_sums is not None else None,
            of_weight=of_weight,
            of_bias=of_bias,
        )
        incoming = Incoming(grad_out, grad_sums, segment, grad_pre)
        saved = Saved(statistics, weight, formula.centre, formula.axes, formula.members)
        grad_x, copy, grad_total, *of_vectors, _ = norm_backward(pre, *dtypes, *incoming, *saved)
        grad_addend = grad_x if of_addend == of_x else copy
        grad_residual = grad_out if dtypes.total is None else grad_total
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


# The groups of `norm`'s arguments. The rule fills them with nodes, and the operator gets values.
class Normalised(NamedTuple):
    x: Any
    addend: Any
    axes: int
    weight: Any
    bias: Any
    eps: Any
    centre: bool
    member_axes: int = 0  # along how many of the first axes the weight or the bias varies


class Result(NamedTuple):
    residual: Any
    out_dtype: torch.dtype


class Summed(NamedTuple):
    plan: list[Any]  # empty if there is no sum
    sums_shape: list[Any]
    sums_dtype: torch.dtype | None = None
    sum_residual: bool = False
    mean: bool = False


def _for_each_member(parameter: Tensor, given: Normalised) -> Tensor:
    shape, first = given.x.shape, given.member_axes
    sizes = *shape[:first], *[1] * (len(shape) - first - given.axes), *shape[-given.axes :]
    return parameter.expand(sizes).contiguous()


@fused_operator(
    "(Tensor x, Tensor? addend, int axes, Tensor? weight, Tensor? bias, float eps, bool centre,"
    " int member_axes, Tensor? residual, ScalarType out_dtype, Tensor[] plan, SymInt[] sums_shape,"
    " ScalarType? sums_dtype, bool sum_residual, bool mean) -> Tensor[]"
)
def norm(*arguments: Any) -> list[Tensor]:
    """Called as `norm(*Normalised, *Result, *Summed)`.

    Returns pre if there is an addend, then out, and then the sums if there is a plan.
    """
    given, result, summed = in_groups(arguments, Normalised, Result, Summed)
    segments = math.prod(summed.sums_shape[:-1])
    weight, bias, members = given.weight, given.bias, math.prod(given.x.shape[: given.member_axes])
    if given.member_axes:
        weight = _for_each_member(bias.new_ones(()) if weight is None else weight, given)
        bias = None if bias is None else _for_each_member(bias, given)
    formula = Formula(
        given.axes, given.eps, given.centre, segments, summed.sum_residual, summed.mean, members
    )
    how = _Settings(formula, result.out_dtype, summed.sums_dtype)
    addend, residual = (
        None if t is None else as_matrix(t, given.axes) for t in (given.addend, result.residual)
    )
    tensors = given.x, addend, weight, bias, residual, *summed.plan
    out, sums, pre = _Norm.apply(how, *tensors)
    results = [*([] if pre is None else [pre]), reshaped(out, given.x.shape)]
    return results + ([with_shape(sums, summed.sums_shape)] if summed.plan else [])
