"""`layer_norm` and `rms_norm`, for use with or without compiling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.limits import MAX_NORM_WIDTH, MAX_ROWS, why_no_kernels
from meshfuse.ops.functional.dispatch import wants_kernels
from meshfuse.ops.norm import (
    BackwardDtypes,
    Formula,
    ForwardDtypes,
    ForwardOperands,
    Incoming,
    Saved,
    as_matrix,
    norm_backward,
    norm_forward,
    reshaped,
    shaped,
)
from meshfuse.ops.registration import fused_operator, without_autocast


def default_eps(dtype: torch.dtype) -> float:
    """RMSNorm's: the epsilon of what it computes in."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _pytorchs(x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool) -> Tensor:
    return (
        F.layer_norm(x, shape, weight, bias, eps) if centre else F.rms_norm(x, shape, weight, eps)
    )


def _differentiable_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, centre: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of x, the weight and the bias, in plain PyTorch."""
    grad, x = grad.float(), x.float()
    centred = x - x.mean(1, keepdim=True) if centre else x
    rstd = torch.rsqrt(centred.square().mean(1, keepdim=True) + eps)
    unit, scaled = centred * rstd, grad if weight is None else grad * weight
    across = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    across = across - scaled.mean(1, keepdim=True) if centre else across
    return across * rstd, (grad * unit).sum(0), grad.sum(0)


class _FunctionalNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, how: tuple[Any, ...]) -> Any:
        eps, centre, axes, dtype = ctx.how = how
        kept = torch.float32 if any(ctx.needs_input_grad) else None
        dtypes = ForwardDtypes(out=dtype, statistics=kept)
        operands = ForwardOperands(weight=weight, bias=bias)
        out, _, _, statistics, _ = norm_forward(x, *dtypes, *operands, *Formula(axes, eps, centre))
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(x, statistics, weight)
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, statistics, weight = ctx.saved_tensors
        (eps, centre, axes, _), needed = ctx.how, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or internals.is_batched(grad):
            vector = None if weight is None else weight.flatten()
            grads = _differentiable_gradients(grad, as_matrix(x, axes), vector, eps, centre)
        else:
            dtypes = (x.dtype, None if weight is None else weight.dtype, ctx.bias_dtype)
            of_x, of_weight, of_bias = (
                d if n else None for d, n in zip(dtypes, needed, strict=True)
            )
            wanted = BackwardDtypes(of_x=of_x, of_weight=of_weight, of_bias=of_bias)
            saved = Saved(statistics, weight, centre, axes)
            grad_x, _, _, grad_weight, grad_bias, _ = norm_backward(
                x, *wanted, *Incoming(grad), *saved
            )
            grads = grad_x, grad_weight, grad_bias
        shapes = (x.shape, x.shape[-axes:], x.shape[-axes:])
        return *shaped(grads, [s if n else None for s, n in zip(shapes, needed, strict=True)]), None


@fused_operator(
    "(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float? eps, bool centre) -> Tensor"
)
def functional_norm(
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
) -> Tensor:
    operands, axes = [t for t in (x, weight, bias) if t is not None], len(shape)
    if (
        any(why_no_kernels(t.device, t.dtype) or t.device != x.device for t in operands)
        or internals.is_retracing()
        or None in map(internals.size_hint, x.shape)
        or not 0 < axes <= x.ndim
        or list(x.shape[-axes:]) != shape
        or not 0 < (width := math.prod(shape)) <= MAX_NORM_WIDTH
        or not 0 < x.numel() // width <= MAX_ROWS
        or not (centre or x.is_contiguous())  # PyTorch's RMSNorm may keep the input's layout
    ):
        return _pytorchs(x, shape, weight, bias, eps, centre)
    dtype = x.dtype
    is_usual = all(t.dtype == dtype and (t is x or list(t.shape) == shape) for t in operands)
    if not is_usual or torch.is_autocast_enabled(x.device.type):
        with torch.no_grad():  # on one row, PyTorch checks the arguments and tells the dtype
            dtype = _pytorchs(x.new_zeros((1, *shape)), shape, weight, bias, eps, centre).dtype
    how = (default_eps(x.dtype) if eps is None else eps, centre, axes, dtype)
    return reshaped(_FunctionalNorm.apply(x, weight, bias, how), x.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, with its arguments, dtypes and errors."""
    if wants_kernels(input):
        return functional_norm(input, normalized_shape, weight, bias, eps, True)
    return torch.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with its arguments, dtypes and errors."""
    if wants_kernels(input):
        return functional_norm(input, normalized_shape, weight, None, eps, False)
    return torch.rms_norm(input, normalized_shape, weight, eps)
