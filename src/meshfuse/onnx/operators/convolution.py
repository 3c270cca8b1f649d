"""Convolutions and pools, over [batch, channels, *space]."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.operators.layout import pad_with
from meshfuse.onnx.operators.reductions import lowest
from meshfuse.onnx.operators.table import on_tensors

Sizes = Sequence[int]
AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

_MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVERAGE_POOLS = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class _Window(NamedTuple):
    """One entry for each axis of space."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def padded_by(self, totals: Sizes, auto_pad: AutoPad) -> "_Window":
        before = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
        after = [total - before[axis] for axis, total in enumerate(totals)]
        return _Window(self.kernel, self.strides, self.dilations, before, after)

    def suits_pytorch_pools(self, x: Tensor) -> bool:
        is_narrow = all(2 * size <= self.kernel[axis] for axis, size in enumerate(self.before))
        return self.before == self.after and is_narrow and x.ndim <= 5 and x.is_floating_point()


def _window(
    x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: AutoPad
) -> _Window:
    rank = len(kernel)
    if x.ndim != rank + 2:
        raise RuntimeError(f"a kernel with {rank} axes does not fit the shape {list(x.shape)}")
    pads = list(pads) if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    ones = [1] * rank
    window = _Window(
        list(kernel), list(strides or ones), list(dilations or ones), pads[:rank], pads[rank:]
    )
    if not auto_pad.startswith("SAME"):
        return window
    totals = [
        max(window.span(axis) - 1 - (size - 1) % window.strides[axis], 0)
        for axis, size in enumerate(x.shape[2:])
    ]
    return window.padded_by(totals, auto_pad)


@on_tensors("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = window.before
    if window.before != window.after:
        x, padding = pad_with(x, window.before, window.after), [0] * len(padding)
    function = _CONVOLUTIONS[x.ndim - 3]
    return function(x, weight, bias, window.strides, padding, window.dilations, group)


@on_tensors("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    """In full, and then cut or extended to the shape that is asked for."""
    given = pads if auto_pad == "NOTSET" else ()
    window = _window(x, weight.shape[2:], strides, dilations, given, "NOTSET")
    rank = len(window.kernel)
    extra = list(output_padding or [0] * rank)
    y = _TRANSPOSED[rank - 1](x, weight, None, window.strides, 0, 0, group, window.dilations)
    if output_shape or auto_pad.startswith("SAME"):
        same = [size * window.strides[axis] for axis, size in enumerate(x.shape[2:])]
        wanted = output_shape[-rank:] if output_shape else same
        totals = [size + extra[axis] - wanted[axis] for axis, size in enumerate(y.shape[2:])]
        window = window.padded_by([max(total, 0) for total in totals], auto_pad)
        extra = [size - min(totals[axis], 0) for axis, size in enumerate(extra)]
    after = [size - window.after[axis] for axis, size in enumerate(extra)]
    y = pad_with(y, [-size for size in window.before], after)
    return y if bias is None else y + bias.view(-1, *[1] * rank)


def _windows(x: Tensor, window: _Window, ceil_mode: int, padding: float, beyond: float) -> Tensor:
    """[batch, channels, *windows, elements]. With `ceil_mode`, some reach `beyond` the padding."""
    rank, overhang = len(window.kernel), []
    for axis, size in enumerate(x.shape[2:]):
        start, stride = window.before[axis], window.strides[axis]
        room = start + size + window.after[axis] - window.span(axis)
        last = (room + stride - 1) // stride * stride
        overhang.append(last - room if ceil_mode and last < start + size else 0)
    x = pad_with(pad_with(x, window.before, window.after, padding), [0] * rank, overhang, beyond)
    for axis in range(rank):
        x = x.unfold(2 + axis, window.span(axis), window.strides[axis])
        x = x[..., :: window.dilations[axis]]
    return x.flatten(2 + rank)


def _element_numbers(x: Tensor, column_major: int) -> Tensor:
    numbers = torch.arange(x.numel(), device=x.device)
    if not column_major:
        return numbers.view(x.shape)
    return numbers.view(*x.shape[:2], *x.shape[2:][::-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))


@on_tensors("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: int,
) -> list[Tensor]:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1 and window.suits_pytorch_pools(x):
        how = window.kernel, window.strides, window.before, window.dilations, bool(ceil_mode)
        return [_MAX_POOLS[x.ndim - 3](x, *how)]
    candidates = _windows(x, window, ceil_mode, lowest(x.dtype), lowest(x.dtype))
    if outputs == 1:
        return [candidates.amax(-1)]
    largest = candidates.amax(-1, keepdim=True)
    numbers = _windows(_element_numbers(x, storage_order), window, ceil_mode, -1, -1)
    first = (~(candidates < largest) & (numbers >= 0)).byte().argmax(-1, keepdim=True)
    return [largest.squeeze(-1), numbers.gather(-1, first).squeeze(-1)]


@on_tensors("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if window.suits_pytorch_pools(x) and x.ndim < 5 and math.prod(window.dilations) == 1:
        how = window.kernel, window.strides, window.before, bool(ceil_mode)
        return _AVERAGE_POOLS[x.ndim - 3](x, *how, bool(count_include_pad))
    ones = x.new_ones(1, 1, *x.shape[2:])
    share = _windows(ones, window, ceil_mode, bool(count_include_pad), 0).mean(-1)
    return _windows(x, window, ceil_mode, 0, 0).mean(-1) / share


@on_tensors("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    p: int = 2,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return torch.linalg.vector_norm(_windows(x, window, ceil_mode, 0, 0), p, -1)


@on_tensors("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@on_tensors("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@on_tensors("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True) if x.ndim > 2 else x.abs()
