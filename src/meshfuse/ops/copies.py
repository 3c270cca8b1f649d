"""Copies that Inductor cannot see into, and so can neither remove, move nor do in place."""

from typing import Any

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.registration import fused_operator, kernel_operator, writing_operator


@kernel_operator(
    "(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
    only_launches=False,
)
def opaque_copy(copy: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    copy.copy_(x)


@kernel_operator(
    "(Tensor x) -> Tensor", lambda x: x.new_empty_strided(x.shape, x.stride()), only_launches=False
)
def strided_copy(copy: Tensor, x: Tensor) -> None:
    """With the strides of `x`, also where its elements overlap."""
    span = [copy.untyped_storage().nbytes() // copy.itemsize]
    copy.as_strided(span, [1]).copy_(x.as_strided(span, [1]))


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Any:
        ctx.dtype = x.dtype
        return opaque_copy(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to(ctx.dtype), None


@fused_operator("(Tensor x, ScalarType dtype) -> Tensor")
def snapshot(x: Tensor, dtype: torch.dtype) -> Any:
    """A copy for backward to keep. Inductor would remove a `clone`, and keep `x` itself."""
    return _Snapshot.apply(x, dtype)


@writing_operator("(Tensor(a!)[] inputs, Tensor[] values, Tensor[] results) -> ()")
def write_back_(inputs: list[Tensor], values: list[Tensor], results: list[Tensor]) -> None:
    """Copy each value into its input, all at once: `a, b = b, a` swaps the two.

    `results` are not read. As arguments, they have to be computed before any input changes.
    """
    written = {key for tensor in inputs for key in internals.storage_keys(tensor)}
    apart = [v.clone() if internals.storage_keys(v) & written else v for v in values]
    internals.copy_each(inputs, apart)
