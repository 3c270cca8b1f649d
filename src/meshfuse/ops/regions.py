"""A mark on the result of a checkpointed region. `passes.lower.regions` adds and removes it."""

from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.registration import fused_operator, kernel_operator


@kernel_operator(
    "(Tensor x) -> Tensor", lambda x: x.new_empty_strided(x.shape, x.stride()), only_launches=False
)
def region_mark(copy: Tensor, x: Tensor) -> None:
    copy.copy_(x)


class _Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        return region_mark(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad


@fused_operator("(Tensor x) -> Tensor")
def region_result(x: Tensor) -> Any:
    return _Marked.apply(x)
