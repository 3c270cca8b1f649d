"""Linears of one input, such as a query, a key and a value, as one matmul."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.ops.cublas import matmul
from meshfuse.ops.matrices import as_rows, dense_rows, with_shape
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast

MAX_SHARED_INPUT_LINEARS = 4
_RESULTS = ", ".join(["Tensor?"] * MAX_SHARED_INPUT_LINEARS)


def _allocate(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> tuple[Tensor | None, ...]:
    outs = [x.new_empty((x.shape[0], weight.shape[0])) for weight in weights]
    return (*outs, *[None] * (MAX_SHARED_INPUT_LINEARS - len(outs)))


@kernel_operator(f"(Tensor x, Tensor[] weights, Tensor[] biases) -> ({_RESULTS})", _allocate)
def shared_input_matmuls(
    outs: tuple[Tensor, ...], x: Tensor, weights: list[Tensor], biases: list[Tensor]
) -> None:
    from meshfuse.kernels.matmul import shared_input_linears as kernel

    if len({weight.stride() for weight in weights}) > 1:
        weights = [weight.contiguous() for weight in weights]
    kernel.shared_input_linears(
        dense_rows(x), weights, [*map(dense_rows, biases)], outs[: len(weights)]
    )


class _SharedInputLinears(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, count: int, x: Tensor, *parameters: Tensor) -> Any:
        weights, biases = list(parameters[:count]), list(parameters[count:])
        ctx.has_bias = bool(biases)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *weights)
        return shared_input_matmuls(x, weights, biases)[:count]

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Any:  # type: ignore[override]
        x, *weights = ctx.saved_tensors
        pairs = list(zip(grads, weights, strict=True))
        shares = [matmul(grad, w, layer=w) for grad, w in pairs if grad is not None]
        return (
            None,
            functools.reduce(torch.add, shares) if shares else None,  # one matmul, in the end
            *(None if grad is None else matmul(grad.T, x, layer=w) for grad, w in pairs),
            *(None if grad is None else grad.sum(0) for grad in grads if ctx.has_bias),
        )


@fused_operator("(Tensor x, Tensor[] weights, Tensor[] biases, ScalarType dtype) -> Tensor[]")
def shared_input_linears(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """The weights have one shape. There is a bias for each, or for none."""
    parameters = [parameter.to(dtype) for parameter in (*weights, *biases)]
    outs = _SharedInputLinears.apply(len(weights), as_rows(x.to(dtype)), *parameters)
    return [with_shape(out, [*x.shape[:-1], out.shape[1]]) for out in outs]
