"""Joining tensors and cutting them apart, where Inductor cannot undo it.

Given a plain `cat` it makes one copy loop for each piece, and given a plain split it computes what
came before once for each piece.
"""

from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.registration import fused_operator, kernel_operator, opaque_operator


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
