"""`affine`, for use with or without compiling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse import internals
from meshfuse.kernels.runtime.limits import MAX_ROWS, why_no_kernels
from meshfuse.ops.activations import ACTIVATIONS, activation_backward
from meshfuse.ops.alignment import aligned, padded
from meshfuse.ops.cublas import has_epilogue_for, matmul
from meshfuse.ops.functional.dispatch import wants_kernels
from meshfuse.ops.layer import judged_width, kernel_wins, layer
from meshfuse.ops.matrices import as_rows, with_shape
from meshfuse.ops.registration import fused_operator, without_autocast


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    pre = F.linear(x, weight, bias)
    return pre if activation is None else ACTIVATIONS[activation](pre)


class _Affine(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, how: tuple[Any, bool]) -> Tensor:
        ctx.activation, has_backward = how
        out, kept = layer([x], [weight], bias, [], [], ctx.activation, x.dtype, has_backward)
        ctx.save_for_backward(x, weight, bias, None if ctx.activation is None else kept)
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        *operands, kept = ctx.saved_tensors
        (x, weight, bias), needed = operands, ctx.needs_input_grad[:3]
        if (is_twice := torch.is_grad_enabled()) or internals.is_batched(grad):
            with torch.enable_grad():  # views keep a tensor's two roles apart
                views: list[Any] = [t if t is None else t.view_as(t) for t in operands]
                x, weight, bias = views
                out = _reference(x, weight, bias, ctx.activation)
            wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
            found = iter(torch.autograd.grad(out, wanted, grad, create_graph=is_twice))
            return *(next(found) if is_needed else None for is_needed in needed), None
        grad, sums = activation_backward(grad, kept, ctx.activation, needed[2])
        whole = padded(weight, -2)
        grad_x = matmul(grad, whole, layer=whole) if needed[0] else None
        grad_weight = matmul(grad.T, x, layer=whole)[: len(weight)] if needed[1] else None
        return grad_x, grad_weight, sums, None


@fused_operator("(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor")
def functional_affine(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    operands, device = [t for t in (x, weight, bias) if t is not None], x.device.type
    is_cast = torch.is_autocast_enabled(device) and all(
        t.is_floating_point() and t.dtype != torch.float64 for t in operands
    )
    dtype = torch.get_autocast_dtype(device) if is_cast else x.dtype
    if (
        why_no_kernels(x.device, dtype)
        or internals.is_retracing()
        or any(t.device != x.device or (t.dtype != dtype and not is_cast) for t in operands)
        or None in map(internals.size_hint, x.shape)
        or (x.ndim < 2 or weight.ndim != 2 or x.shape[-1] != weight.shape[1])
        or (bias is not None and bias.shape != weight.shape[:1])
        or not (weight.numel() and 0 < x.numel() // x.shape[-1] <= MAX_ROWS)
    ):
        return _reference(x, weight, bias, activation)
    width, depth = weight.shape
    has_backward = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
    written = judged_width(width, dtype)
    is_ours = kernel_wins([aligned(depth)], written, dtype) and (activation or written != width)
    if not (
        is_ours
        or (bias is not None and has_epilogue_for(weight.shape, x.device, activation, has_backward))
    ):
        return _reference(x, weight, bias, activation)
    matrices = padded(as_rows(x.to(dtype))), padded(weight.to(dtype))
    bias = None if bias is None else bias.to(dtype)
    out = _Affine.apply(*matrices, bias, (activation, has_backward))
    return with_shape(out, [*x.shape[:-1], width])


def affine(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`activation(F.linear(x, weight, bias))`, in one kernel where that is faster.

    `activation` is None, "relu", "silu", "gelu" (with erf) or "gelu_tanh".
    """
    if activation is not None and (
        not isinstance(activation, str) or activation not in ACTIVATIONS
    ):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be None or one of {names}, got {activation!r}")
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_plain = all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in tensors)
    if is_plain and weight.ndim == 2:
        results = x.numel() // max(weight.shape[1], 1) * weight.shape[0]
        if wants_kernels(x, results):
            return functional_affine(x, weight, bias, activation)
    return _reference(x, weight, bias, activation)
