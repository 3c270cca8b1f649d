"""Index plans: an index checked, flattened and sorted, once for everything that uses it.

A tensor [*outer, size, *inner, width] indexed along `size` is a matrix indexed by rows, so the
other operators know only matrices. A plan is built on every call, with no host synchronisation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import MAX_ROWS, partial_count
from meshfuse.ops.registration import fused_operator, kernel_operator


class Plan(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # int32 [rows]: each row's segment, in range
    order: Tensor  # int32 [rows]: the rows, stably sorted by segment
    items: Tensor  # int32 [partials + segments, 4]: see `kernels.graph.plan`

    @staticmethod
    def each(flat: Sequence[Tensor]) -> list["Plan"]:
        """Operators take their plans as one list of tensors."""
        return [Plan(*flat[start : start + 3]) for start in range(0, len(flat), 3)]

    def counts(self, segments: int) -> Tensor:
        """The divisor of each segment's mean, [segments, 1]."""
        own = self.items.narrow(0, partial_count(self.index.shape[0]), segments)
        return (own[:, 3:] - own[:, :1]).clamp(min=1)


def check_bounds(index: Tensor, size: int, wrap: bool) -> None:
    """Raise as eager does, for an index on the CPU."""
    if index.numel():
        low, high = map(int, torch.aminmax(index))
        if high >= size or low < (-size if wrap else 0):
            value = high if high >= size else low
            raise IndexError(f"index {value} is out of range for an axis of size {size}")


@kernel_operator(
    "(Tensor index, SymInt size, bool wrap) -> Tensor",
    lambda index, size, wrap: index.new_empty(index.shape),
    only_launches=False,
)
def checked_index(checked: Tensor, index: Tensor, size: int, wrap: bool) -> None:
    """A copy of a CPU index, or an IndexError: Inductor's threaded loops abort the process."""
    check_bounds(index, size, wrap)
    checked.copy_(index)


def _allocate_flat(index: Tensor, size: int, outer: int, inner: int, wrap: bool) -> Tensor:
    return index.new_empty(outer * index.shape[0] * inner, dtype=torch.int32)


@kernel_operator(
    "(Tensor index, SymInt size, SymInt outer, SymInt inner, bool wrap) -> Tensor", _allocate_flat
)
def flat_index(flat: Tensor, index: Tensor, size: int, outer: int, inner: int, wrap: bool) -> None:
    from meshfuse.kernels.graph import plan

    if (rows := max(flat.shape[0], outer * size * inner)) > MAX_ROWS:
        raise ValueError(f"meshfuse indexes at most {MAX_ROWS:,} rows, got {rows:,}")
    if index.is_cpu:
        check_bounds(index, size, wrap)
    plan.flat_index(index, flat, size, inner, wrap)


def _allocate_sorted(flat: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    rows = flat.shape[0]
    return flat.new_empty(rows), flat.new_empty((partial_count(rows) + segments, 4))


@kernel_operator("(Tensor flat, SymInt segments) -> (Tensor, Tensor)", _allocate_sorted)
def sort_index(outputs: tuple[Tensor, Tensor], flat: Tensor, segments: int) -> None:
    from meshfuse.kernels.graph import plan, sort

    plan.work_items(sort.sort(flat, segments), *outputs)


@fused_operator(
    "(Tensor index, SymInt size, SymInt[] outer, SymInt[] inner, bool wrap)"
    " -> (Tensor, Tensor, Tensor)"
)
def index_plan(
    index: Tensor, size: int, outer: list[int], inner: list[int], wrap: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The plan of a vector `index`. With `wrap`, negative entries count from the end."""
    before, after = math.prod(outer), math.prod(inner)
    flat = flat_index(index.flatten(), size, before, after, wrap)
    order, items = sort_index(flat, before * size * after)
    return flat, order, items
