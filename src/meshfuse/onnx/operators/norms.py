"""Normalisations. PyTorch keeps statistics in float32 or wider, whatever `stash_type` says."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.dtypes import widened
from meshfuse.onnx.host import Place, axis_of
from meshfuse.onnx.operators.layout import pad_with
from meshfuse.onnx.operators.table import TypeCode, on_tensors


def _fits(parameter: Tensor | None, x: Tensor, axis: int) -> bool:
    """Whether PyTorch's norms take it; ONNX's also broadcast."""
    return parameter is None or (parameter.shape == x.shape[axis:] and parameter.dtype == x.dtype)


@on_tensors("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: TypeCode = 1,
    outputs: int,
    place: Place,
) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    if _fits(scale, x, axis) and _fits(bias, x, axis):
        y = F.layer_norm(x, scale.shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return [y]
    rows, axes = x.to(place.dtype(stash_type)), list(range(axis, x.ndim))
    variance, mean = torch.var_mean(rows, axes, correction=0, keepdim=True)
    return [y, mean, torch.rsqrt(variance + epsilon)][:outputs]


@on_tensors("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: TypeCode = 1
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if _fits(scale, x, axis):
        return F.rms_norm(x, scale.shape, scale, epsilon)
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@on_tensors("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> list[Tensor]:
    """Written out, since the rules have to take PyTorch's function for a write."""
    axes, running = [0, *range(2, x.ndim)], []
    wide = widened(x)
    if training_mode or outputs > 1:  # before opset 14, the outputs tell the mode
        new_variance, new_mean = torch.var_mean(wide, axes, correction=0)
        for old, new in ((mean, new_mean), (variance, new_variance)):
            running.append((old * momentum + new * (1 - momentum)).to(old.dtype))
        mean, variance = new_mean, new_variance
    factor = scale * torch.rsqrt(variance.to(wide.dtype) + epsilon)
    channels = (-1,) + (1,) * (x.ndim - 2)
    y = (wide - mean.view(channels)) * factor.view(channels) + bias.view(channels)
    return [y.to(x.dtype), *running, mean, variance][:outputs]


@on_tensors("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, scale.shape[0], scale, bias, epsilon)


@on_tensors("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: TypeCode = 1,
    opset: int,
) -> Tensor:
    if opset < 21:  # one of each for a group, not for a channel
        scale, bias = (p.repeat_interleave(x.shape[1] // num_groups) for p in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@on_tensors("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(length == 0, 1, length)


@on_tensors("MeanVarianceNormalization")
def standardise(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    spread, mean = torch.std_mean(x, list(axes), correction=0, keepdim=True)
    return (x - mean) / (spread + epsilon)


@on_tensors("LRN")
def local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = pad_with(
        widened(x).square().movedim(1, -1),
        [(size - 1) // 2],
        [size // 2],
    )
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x / (bias + alpha * means) ** beta).to(x.dtype)
