"""Reductions, running sums and selections along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from meshfuse.onnx.dtypes import widened
from meshfuse.onnx.host import axis_of
from meshfuse.onnx.operators.table import Number, Numbers, on_tensors
from meshfuse.onnx.operators.unsigned import from_sortable, signed, sortable

Reduce = Callable[[Tensor, list[int], bool], Tensor]


def reduced_axes(rank: int, axes: Numbers | None, noop_with_empty_axes: int) -> list[int]:
    if axes:
        return [axis_of(axis, rank) for axis in axes]
    return [] if noop_with_empty_axes else list(range(rank))


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else dtype != torch.bool and torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(dtype).max


def _wide(x: Tensor) -> Tensor:
    """For results that fit a dtype although their intermediates do not."""
    return widened(x) if x.is_floating_point() else x.double()


def _sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return signed(x).sum(axes, keep)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    count = math.prod([x.shape[axis] for axis in axes])
    return torch.div(_sum(x, axes, keep), count, rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = signed(x).prod(axis, keep)
    return x


def _extreme(function: Reduce, of_nothing: Callable[[torch.dtype], float]) -> Reduce:
    def reduce(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if any(x.shape[axis] == 0 for axis in axes):
            return torch.full_like(_sum(x, axes, keep), of_nothing(x.dtype), dtype=x.dtype)
        return from_sortable(function(sortable(x), axes, keep), x.dtype)

    return reduce


def _reduction(reduce: Reduce) -> Callable[..., Tensor]:
    def apply(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if chosen := reduced_axes(x.ndim, axes, noop_with_empty_axes):
            result = reduce(x, chosen, bool(keepdims))
        else:  # squares and logarithms still apply
            result = reduce(x.unsqueeze(0), [0], False)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return apply


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _extreme(torch.amax, lowest),
    "Min": _extreme(torch.amin, _highest),
    "SumSquare": lambda x, axes, keep: signed(x).square().sum(axes, keep),
    "L1": lambda x, axes, keep: signed(x).abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(_wide(x), 2, axes, keep),
    "LogSum": lambda x, axes, keep: _wide(x).sum(axes, keep).log(),
    "LogSumExp": lambda x, axes, keep: _wide(x).logsumexp(axes, keep),
}
for _name, _reduce in _REDUCTIONS.items():
    on_tensors(f"Reduce{_name}")(_reduction(_reduce))


def _position_of(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(sortable(x).flip(axis), axis, bool(keepdims))
        return function(sortable(x), axis, bool(keepdims))

    return apply


on_tensors("ArgMax")(_position_of(torch.argmax))
on_tensors("ArgMin")(_position_of(torch.argmin))


def _running(function: Callable[[Tensor, int], Tensor], start: int) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        terms = signed(x).flip(axis) if reverse else signed(x)
        if exclusive and x.shape[axis] > 0:
            first = torch.full_like(terms.narrow(axis, 0, 1), start)
            terms = torch.cat([first, terms.narrow(axis, 0, x.shape[axis] - 1)], axis)
        result = function(terms, axis)
        return (result.flip(axis) if reverse else result).to(x.dtype)

    return apply


on_tensors("CumSum")(_running(torch.cumsum, 0))
on_tensors("CumProd")(_running(torch.cumprod, 1))


@on_tensors("TopK")
def top(
    x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1, outputs: int
) -> list[Tensor]:
    """By sorting, since the earlier of two equal elements has to come first."""
    values, positions = torch.sort(sortable(x), dim=axis, descending=bool(largest), stable=True)
    return [from_sortable(values.narrow(axis, 0, k), x.dtype), positions.narrow(axis, 0, k)][
        :outputs
    ]
