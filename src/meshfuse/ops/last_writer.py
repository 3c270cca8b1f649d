"""A scatter with repeated targets, in which the last row for each target wins."""

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.registration import fused_operator, kernel_operator


@kernel_operator("(Tensor index, SymInt size) -> Tensor", lambda index, size: index.new_empty(size))
def last_writers(last: Tensor, index: Tensor, size: int) -> None:
    from meshfuse.kernels.graph.last_writer import last_writer

    last_writer([index.contiguous()], last)


@fused_operator("(Tensor base, int axis, Tensor index, Tensor rows) -> Tensor")
def copy_in_order(base: Tensor, axis: int, index: Tensor, rows: Tensor) -> Tensor:
    """`index_copy` in which the last row for each target wins, and alone gets a gradient."""
    position = torch.arange(index.shape[0], device=index.device)
    if why_no_kernels(index.device, torch.float32):
        last = position.new_zeros(base.shape[axis]).scatter_reduce(0, index, position, "amax")[
            index
        ]
    else:
        last = last_writers(index, base.shape[axis])[index]
    agreed = rows.detach().index_select(axis, last)  # so that a race has one outcome
    if rows.requires_grad:
        wins = (last == position).view(-1, *[1] * (rows.ndim - 1 - axis))
        agreed = torch.where(wins, rows, agreed)
    return base.index_copy(axis, index, agreed)
