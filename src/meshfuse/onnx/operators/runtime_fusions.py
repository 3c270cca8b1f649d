"""The fused layers that ONNX Runtime's optimisers write, taken apart for the rules to fuse anew.

A bias is added first, so that it stands next to the product that comes before the node.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.dtypes import widened
from meshfuse.onnx.host import Place, axis_of
from meshfuse.onnx.operators import activations
from meshfuse.onnx.operators.convolution import AutoPad, Sizes, convolve
from meshfuse.onnx.operators.norms import rms_norm
from meshfuse.onnx.operators.products import gemm
from meshfuse.onnx.operators.table import TypeCode, on_tensors

Activation = Literal[
    "Clip", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu",
    "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip

_ACTIVATIONS = {
    "Clip": torch.clamp,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "LeakyRelu": activations.leaky_relu,
    "Relu": activations.relu,
    "Selu": activations.selu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": torch.tanh,
    "ThresholdedRelu": activations.thresholded_relu,
}


def _plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term


@on_tensors("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_plus(x, bias))


@on_tensors("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(_plus(x, bias), approximate="tanh")


@on_tensors("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@on_tensors("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    settings = {name: value for name, value in given.items() if value is not None}
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _ACTIVATIONS[activation](product, **settings)  # type: ignore[operator]


@on_tensors("com.microsoft.FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation,
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    y = convolve(
        x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads,
        strides=strides,
    )  # fmt: skip
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    settings = dict(zip(names, activation_params, strict=False))
    return _ACTIVATIONS[activation](_plus(y, residual), **settings)  # type: ignore[operator]


@on_tensors("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: TypeCode = 1,
    outputs: int,
    place: Place,
) -> list[Tensor]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon)
    if outputs == 1:
        return [y]
    axes = list(range(axis_of(axis, x.ndim), x.ndim))
    return [y, torch.rsqrt(x.to(place.dtype(stash_type)).square().mean(axes, True) + epsilon)]


@on_tensors("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Tensor]:
    total = _plus(x, bias) + skip
    y = F.layer_norm(total, total.shape[-1:], scale, shift, epsilon)
    if outputs == 1:
        return [y]
    variance, mean = torch.var_mean(widened(total), -1, correction=0, keepdim=True)
    return [y, mean, torch.rsqrt(variance + epsilon), total][:outputs]


@on_tensors("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Tensor]:
    total = _plus(x, bias) + skip
    y = rms_norm(total, scale, epsilon=epsilon)
    if outputs == 1:
        return [y]
    inverse = torch.rsqrt(widened(total).square().mean(-1, keepdim=True) + epsilon)
    return [y, torch.zeros_like(inverse), inverse, total][:outputs]


@on_tensors("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    outputs: int,
) -> list[Tensor]:
    """The second result is the number of tokens that the mask keeps in each sequence."""
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
    total = F.embedding(tokens, token_table) + F.embedding(positions, position_table)
    if segments is not None and segment_table is not None:
        total = total + F.embedding(segments, segment_table)
    y = F.layer_norm(total, total.shape[-1:], scale, shift, epsilon)
    kept = torch.zeros_like(tokens) if mask is None else mask == 1
    return [y, kept.sum(1, dtype=torch.int32), total][:outputs]
