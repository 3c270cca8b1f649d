"""Segment sums and gathers. Each is the other's backward, so both differentiate to any order."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.matrices import dense_rows, with_shape
from meshfuse.ops.plan import Plan, checked_index, index_plan
from meshfuse.ops.registration import fused_operator, kernel_operator


def _fill(values: Tensor, sums: Iterable[tuple[Tensor, Tensor, Tensor]], mean: bool) -> None:
    from meshfuse.kernels.graph.segments import Sum, segment_sum

    if wanted := [Sum(order, items, out) for order, items, out in sums if out.numel()]:
        segment_sum(dense_rows(values) if values.ndim == 2 else values.contiguous(), wanted, mean)


def _allocate(
    values: Tensor, order: Tensor, items: Tensor, segments: int, mean: bool, dtype: torch.dtype
) -> Tensor:
    return values.new_empty((*values.shape[:-2], segments, values.shape[-1]), dtype=dtype)


@kernel_operator(
    "(Tensor values, Tensor order, Tensor items, SymInt segments, bool mean, ScalarType dtype)"
    " -> Tensor",
    _allocate,
)
def sum_segments(
    sums: Tensor,
    values: Tensor,
    order: Tensor,
    items: Tensor,
    segments: int,
    mean: bool,
    dtype: torch.dtype,
) -> None:
    """`values` is [rows, width], or [batch, rows, width] for members that share the plan."""
    _fill(values, [(order, items, sums)], mean)


def _allocate_both(values: Tensor, orders: Any, items: Any, segments: list[int]) -> Any:
    return tuple(
        _allocate(values, *each, False, values.dtype)
        for each in zip(orders, items, segments, strict=True)
    )


@kernel_operator(
    "(Tensor values, Tensor[] orders, Tensor[] items, SymInt[] segments) -> (Tensor, Tensor)",
    _allocate_both,
)
def sum_by_both(
    sums: tuple[Tensor, Tensor],
    values: Tensor,
    orders: list[Tensor],
    items: list[Tensor],
    segments: list[int],
) -> None:
    """`sum_segments` by each of two plans, such as those of the senders and the receivers."""
    _fill(values, zip(orders, items, sums, strict=True), False)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, segments: int, mean: bool, *plan: Tensor) -> Any:
        ctx.mean = mean
        ctx.save_for_backward(*plan)
        return sum_segments(values, plan[1], plan[2], segments, mean, values.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        plan = Plan(*ctx.saved_tensors)
        if ctx.mean:
            grad = (grad.float() / plan.counts(grad.shape[-2])).to(grad.dtype)
        return _Gather.apply(grad, *plan), *[None] * 5


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, *plan: Tensor) -> Tensor:
        ctx.segments = table.shape[-2]
        ctx.save_for_backward(*plan)
        return table.index_select(-2, plan[0])  # plain, so Inductor fuses it with its readers

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Sum.apply(grad, ctx.segments, False, *ctx.saved_tensors), *[None] * 3


def _as_table(tensor: Tensor, dim: int, row: int) -> Tensor:
    """As [batch, rows, width], cut before the axes `dim` and `row`; without a batch if it can."""
    table = tensor.flatten(row).flatten(dim, row - 1)
    return table.flatten(0, dim - 1) if dim else table


@fused_operator(
    "(Tensor values, Tensor[] plan, SymInt[] shape, int dim, int row, bool mean) -> Tensor"
)
def planned_sum(
    values: Tensor, plan: list[Tensor], shape: list[int], dim: int, row: int, mean: bool
) -> Tensor:
    """The sum, or mean, of each segment's rows, as a tensor of `shape`.

    The plan is of the axes from `dim` up to `row`. Earlier axes are a batch, and the rest a row.
    """
    sums = _Sum.apply(_as_table(values, dim, row), math.prod(shape[dim:row]), mean, *plan)
    return with_shape(sums, shape)


@fused_operator("(Tensor table, Tensor[] plan, SymInt[] shape, int dim, int row) -> Tensor")
def planned_gather(
    table: Tensor, plan: list[Tensor], shape: list[int], dim: int, row: int
) -> Tensor:
    """Rows of `table`, as a tensor of `shape`. Its backward is `planned_sum`."""
    return with_shape(_Gather.apply(_as_table(table, dim, row), *plan), shape)


@fused_operator(
    "(Tensor values, Tensor index, int dim, SymInt size, bool mean, bool wrap) -> Tensor"
)
def reference_sum(
    values: Tensor, index: Tensor, dim: int, size: int, mean: bool, wrap: bool
) -> Tensor:
    """The segment sum in plain PyTorch, accumulated in float32 or better."""
    index = checked_index(index.flatten(), size, wrap) if index.is_cpu else index.flatten()
    if wrap:
        index = torch.where(index < 0, index + size, index)
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    shape = [size if axis == dim else length for axis, length in enumerate(values.shape)]
    sums = wide.new_zeros(shape).index_add(dim, index, wide)
    if mean:
        counts = index.new_zeros(size).index_add(0, index, torch.ones_like(index)).clamp(min=1)
        sums = sums / counts.view(size, *[1] * (values.ndim - dim - 1))
    return sums.to(values.dtype)


@fused_operator("(Tensor values, Tensor index, SymInt segments) -> Tensor")
def sum_by_index(values: Tensor, index: Tensor, segments: int) -> Any:
    if why_no_kernels(values.device, values.dtype):
        return reference_sum(values, index, 0, segments, False, False)
    width = math.prod(values.shape[1:])
    plan = index_plan(index, segments, [], [], False)
    sums = _Sum.apply(values.reshape(values.shape[0], width), segments, False, *plan)
    return with_shape(sums, [segments, *values.shape[1:]])


def segment_sum(values: Tensor, index: Tensor, num_segments: int) -> Tensor:
    """Add up the rows of `values` that share an `index`: `out[index[i]] += values[i]`.

    `values` is [rows, ...] and floating-point, `index` is [rows], int32 or int64, in any order,
    and the result is [num_segments, ...]. Half precision is summed in float32. Where the kernels
    run, the same inputs give the same bits; elsewhere this is `index_add`.
    """
    if not values.is_floating_point():
        raise TypeError(f"values must be floating-point, got {values.dtype}")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
    if index.ndim != 1 or values.ndim == 0 or index.shape[0] != values.shape[0]:
        raise ValueError(
            "index must have one entry for each row of values, got shapes "
            f"{tuple(index.shape)} and {tuple(values.shape)}"
        )
    if index.device != values.device:
        raise ValueError(f"index is on {index.device} but values are on {values.device}")
    if not isinstance(num_segments, int | torch.SymInt):
        raise TypeError(f"num_segments must be an int, got {num_segments!r}")
    if num_segments < 0:
        raise ValueError(f"num_segments must not be negative, got {num_segments}")
    sums: Tensor = sum_by_index(values, index, num_segments)
    return sums
