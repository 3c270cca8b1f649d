"""Views that autograd can keep track of. Those in Inductor's code are new, unrelated tensors."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.registration import fused_operator, opaque_operator


@opaque_operator("(Tensor(a) view) -> Tensor(a)")
def one_tensor(view: Tensor) -> Tensor:
    """Has Inductor make `view` once, however often the result is returned."""
    return view.detach()  # an operator may not return its own argument


@opaque_operator("(Tensor(a) view, Tensor base) -> Tensor(a)")
def tracked_view(view: Tensor, base: Tensor) -> Tensor:
    """`view`, sharing the count of writes to `base`, unless Inductor has made it a copy."""
    if base.is_inference() or not internals.shares_memory(view, base):
        return view.detach()
    return base.as_strided(view.shape, view.stride(), view.storage_offset()).detach()


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, widths: list[int]) -> Any:
        ends = zip(accumulate(widths), widths, strict=True)
        return tuple(weight[:, end - width : end] for end, width in ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return torch.cat(grads, 1), None


@fused_operator("(Tensor(a -> *) weight, int[] widths) -> Tensor(a)[]")
def columns(weight: Tensor, widths: list[int]) -> list[Tensor]:
    """`split`, by slices, which backward takes again from the weight itself.

    It would keep the results of a `split`, and each would cost forward a `tracked_view`.
    """
    return list(_Columns.apply(weight, widths))
