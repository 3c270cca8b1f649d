"""Joining tensors and cutting them apart, where Inductor cannot undo it.

Given a plain `cat` it makes one copy loop for each piece, and given a plain split it computes what
came before once for each piece.
"""

from typing import Any

import torch
from torch import Tensor

from meshfuse.kernels.limits import why_no_kernels
from meshfuse.ops.library import fused_operator, kernel_operator, opaque_operator


def _resized(like: Tensor, axis: int, length: int) -> Tensor:
    return like.new_empty((*like.shape[:axis], length, *like.shape[axis + 1 :]))


@opaque_operator("(Tensor[] pieces, int axis) -> Tensor")
def opaque_cat(pieces: list[Tensor], axis: int) -> Tensor:
    return torch.cat(pieces, axis).contiguous()


@kernel_operator(
    "(Tensor whole, SymInt[] lengths, int axis) -> Tensor[]",
    lambda whole, lengths, axis: [_resized(whole, axis, length) for length in lengths],
    only_launches=False,
)
def opaque_split(outs: list[Tensor], whole: Tensor, lengths: list[int], axis: int) -> None:
    # On a GPU, this call divides by an empty axis, and takes a permuted tensor for contiguous.
    if whole.numel():
        torch.split_with_sizes_copy(whole.contiguous(), lengths, axis, out=outs)


@opaque_operator("(Tensor[] pieces, int axis) -> Tensor")
def cat_in_place(pieces: list[Tensor], axis: int) -> Tensor:
    """Inductor never calls this: it has each piece computed into its place in the result."""
    return torch.cat(pieces, axis).contiguous()


@kernel_operator("(Tensor index, SymInt size) -> Tensor", lambda index, size: index.new_empty(size))
def last_rows(last: Tensor, index: Tensor, size: int) -> None:
    from meshfuse.kernels.winners import winners

    winners(index.contiguous(), last)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: int, in_place: bool, *pieces: Tensor) -> Any:
        ctx.cut = [piece.shape[axis] for piece in pieces], axis
        ctx.in_place = in_place
        return (cat_in_place if in_place else opaque_cat)(list(pieces), axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, *(grad.split(*ctx.cut) if ctx.in_place else cut(grad, *ctx.cut))


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, lengths: list[int], axis: int) -> Any:
        ctx.axis = axis
        return tuple(opaque_split(whole, lengths, axis))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return join(list(grads), ctx.axis), None, None


@fused_operator("(Tensor[] pieces, int axis) -> Tensor")
def join(pieces: list[Tensor], axis: int) -> Any:
    return _Join.apply(axis, False, *pieces)


@fused_operator("(Tensor whole, SymInt[] lengths, int axis) -> Tensor[]")
def cut(whole: Tensor, lengths: list[int], axis: int) -> list[Tensor]:
    """Each piece is a new, contiguous tensor."""
    return list(_Cut.apply(whole, lengths, axis))


@fused_operator("(Tensor[] fields, int axis) -> Tensor")
def stack_fields(fields: list[Tensor], axis: int) -> Any:
    """`stack`, by one kernel with an output for each field."""
    return _Join.apply(axis, True, *(field.unsqueeze(axis) for field in fields))


@fused_operator("(Tensor base, int axis, Tensor index, Tensor rows) -> Tensor")
def copy_in_order(base: Tensor, axis: int, index: Tensor, rows: Tensor) -> Tensor:
    """`index_copy` in which the last row for each target wins, and alone gets a gradient."""
    position = torch.arange(index.shape[0], device=index.device)
    if why_no_kernels(index.device, torch.float32):
        last = position.new_zeros(base.shape[axis]).scatter_reduce(0, index, position, "amax")[
            index
        ]
    else:
        last = last_rows(index, base.shape[axis])[index]
    agreed = rows.detach().index_select(axis, last)  # so that a race has one outcome
    if rows.requires_grad:
        wins = (last == position).view(-1, *[1] * (rows.ndim - 1 - axis))
        agreed = torch.where(wins, rows, agreed)
    return base.index_copy(axis, index, agreed)
