"""Activations, the softmax family and dropout."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.dtypes import widened
from meshfuse.onnx.host import axis_of
from meshfuse.onnx.operators.table import Number, on_tensors


@on_tensors("Relu")
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@on_tensors("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@on_tensors("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """In float32, 1 + erf(x) leaves three digits at x = -4, and on some CPUs that shows in half
    precision too. Compiled, the one call is faster."""
    loses_digits = x.dtype == torch.float32 or (x.is_cpu and x.element_size() == 2)
    if approximate == "none" and loses_digits and not torch.compiler.is_compiling():
        wide = widened(x)
        return (0.5 * wide * torch.erfc(wide * -math.sqrt(0.5))).to(x.dtype)
    return F.gelu(x, approximate=approximate)


@on_tensors("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@on_tensors("GeGLU")
def gated_gelu(gate: Tensor, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * x


@on_tensors("SwiGLU")
def gated_swish(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@on_tensors("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@on_tensors("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@on_tensors("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@on_tensors("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@on_tensors("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@on_tensors("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217, gamma: float = 1.05070102215) -> Tensor:
    return gamma * F.elu(x, alpha)


@on_tensors("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@on_tensors("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@on_tensors("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@on_tensors("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)  # past which float64 cannot tell it from x either


@on_tensors("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@on_tensors("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Through log1p, since PyTorch's rounds the logarithm of a near certainty to zero."""
    if x.shape[axis] == 0:
        return x
    wide = widened(x)
    largest, position = wide.max(axis, keepdim=True)
    shifted = wide - largest
    others = shifted.exp().scatter(axis, position, 0).sum(axis, keepdim=True)
    return (shifted - others.log1p()).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x


def _along_an_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        """Before opset 13, all axes from `axis` on count as one."""
        axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, -1)
        if opset >= 13:
            return function(x, axis)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return apply


on_tensors("Softmax")(_along_an_axis(torch.softmax))
on_tensors("LogSoftmax")(_along_an_axis(_log_softmax))
on_tensors("Hardmax")(_along_an_axis(_hardmax))


@on_tensors("Dropout")
def dropout(
    x: Tensor,
    ratio: Number = None,
    training_mode: Number = None,
    *,
    seed: int = 0,
    outputs: int,
) -> list[Tensor]:
    """The draws are PyTorch's, so `torch.manual_seed` stands in for `seed`."""
    if not training_mode:
        return [x] if outputs == 1 else [x, torch.ones_like(x, dtype=torch.bool)]
    ratio = 0.5 if ratio is None else ratio
    kept = torch.rand_like(x, dtype=torch.float32) >= ratio
    return [x * kept / (1 - ratio), kept][:outputs]
