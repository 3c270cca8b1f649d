"""A call that keeps only its inputs, and runs again in backward.

PyTorch's non-reentrant `checkpoint` needs both runs to save the same tensors, which a compiled
model does not promise, and the reentrant one does not work with `torch.autograd.grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.graphcast.variables import Frame

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, count: int, *tensors: Tensor) -> Any:
        """`tensors` are `count` inputs, and then the parameters that `function` reads."""
        ctx.function, ctx.count, ctx.parameters = function, count, tensors[count:]
        ctx.save_for_backward(*tensors)  # so that a change to any of them is an error
        return tuple(function([tensor.detach() for tensor in tensors[:count]]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors[: ctx.count]
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in saved]
        with torch.enable_grad():
            outputs = ctx.function(inputs)
        sources, needed = (*inputs, *ctx.parameters), ctx.needs_input_grad[2:]
        wanted = [source for source, is_needed in zip(sources, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def recomputed(
    step: Callable[[list[Frame]], Frame],
    frames: Sequence[Frame],
    names: Sequence[str],
    parameters: Sequence[Tensor],
) -> Frame:
    """`step(frames)`, which returns the variables `names` and draws no random numbers."""
    keys = [list(frame) for frame in frames]

    def flat_step(tensors: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(tensors)
        result = step([{key: next(remaining) for key in own} for own in keys])
        return [result[name] for name in names]

    inputs = [tensor for frame in frames for tensor in frame.values()]
    outputs = _Recomputed.apply(flat_step, len(inputs), *inputs, *parameters)
    return dict(zip(names, outputs, strict=True))
