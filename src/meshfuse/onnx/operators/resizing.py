"""Resampling, one axis at a time: each new element is a weighted sum of a few old ones."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.host import axis_of, rounded
from meshfuse.onnx.operators.table import Numbers, on_tensors

Mode = Literal["nearest", "linear", "cubic"]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


class _Axis(NamedTuple):
    """The scale is `over / under`, kept apart so that whole coordinates come out whole."""

    old: int
    new: int
    over: float
    under: float


def _by_scale(old: int, scale: float) -> _Axis:
    is_whole = scale == int(scale)
    new = old * int(scale) if is_whole else math.floor(rounded(old * scale, torch.float32))
    return _Axis(old, new, scale, 1)


def _by_sizes(old: Sequence[int], sizes: Numbers, policy: Policy) -> list[_Axis]:
    if policy == "stretch":
        return [_Axis(size, sizes[at], sizes[at], size) for at, size in enumerate(old)]
    ratios = [sizes[at] / size for at, size in enumerate(old)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(size, math.floor(size * scale + 0.5), scale, 1) for size in old]


def _unscaled(positions: Tensor, axis: _Axis) -> Tensor:
    """A scale is a float32. Divided in float64, 6 / 1.2 would fall short of 5."""
    quotients = positions * axis.under / axis.over
    return quotients.float().double() if isinstance(axis.over, float) else quotients


def _coordinates(x: Tensor, axis: _Axis, transform: Transform, region: Sequence[float]) -> Tensor:
    """Where each new element lies among the old ones."""
    at = torch.arange(axis.new, dtype=torch.float64, device=x.device)
    if transform == "asymmetric":
        return _unscaled(at, axis)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = region
        if axis.new == 1:
            return at + (0 if transform == "align_corners" else (start + end) / 2 * (axis.old - 1))
        return at * (end - start) * (axis.old - 1) / (axis.new - 1) + start * (axis.old - 1)
    centres = _unscaled(at + 0.5, axis)
    if transform == "half_pixel_symmetric":
        return centres - 0.5 + (axis.old - axis.new * axis.under / axis.over) / 2
    if transform == "pytorch_half_pixel" and axis.new == 1:
        return at
    return centres if transform == "tf_half_pixel_for_nn" else centres - 0.5


def _nearest(coordinates: Tensor, mode: Nearest) -> Tensor:
    if mode in ("floor", "round_prefer_ceil"):
        return (coordinates if mode == "floor" else coordinates + 0.5).floor().long()
    return (coordinates if mode == "ceil" else coordinates - 0.5).ceil().long()


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _interpolate(
    x: Tensor, coordinates: Tensor, cubic: float | None, widening: float, exclude_outside: int
) -> Tensor:
    """Along the last axis, with a filter that `widening` stretches against aliasing."""
    length, reach = x.shape[-1], math.ceil((1 if cubic is None else 2) * widening)
    taps = coordinates.floor()[:, None] + torch.arange(1 - reach, reach + 1, device=x.device)
    distance = (taps - coordinates[:, None]).abs() / widening
    weights = (1 - distance).clamp_min(0) if cubic is None else _cubic(distance, cubic)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
    return (x[..., taps.long().clamp(0, length - 1)] * weights).sum(-1)


@on_tensors("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
    opset: int,
) -> Tensor:
    transform, dtype = coordinate_transformation_mode, x.dtype
    if opset < 11:  # the scales are the second input, and there is one way to sample
        scales, transform = roi if scales is None else scales, "asymmetric"
    chosen = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in chosen]
    if len(sizes or scales or ()) != len(chosen):
        raise RuntimeError(f"it needs a size or a scale for each of {len(chosen)} axes")
    if sizes:
        changes = _by_sizes(old, sizes, keep_aspect_ratio_policy)
    else:
        changes = [_by_scale(old[at], scale) for at, scale in enumerate(scales or ())]
    if mode != "nearest" and not dtype.is_floating_point:
        x = x.double()
    crops, outside = transform == "tf_crop_and_resize", []
    for at, axis in enumerate(chosen):
        change = changes[at]
        region = (roi[at], roi[at + len(chosen)]) if crops and roi else (0, 1)
        if change.over == change.under and region == (0, 1):
            continue
        coordinates = _coordinates(x, change, transform, region)
        if mode == "nearest":
            older: Nearest = "floor" if opset >= 11 or change.over > change.under else "ceil"
            positions = _nearest(coordinates, nearest_mode if opset >= 11 else older)
            x = x.index_select(axis, positions.clamp(0, change.old - 1))
        else:
            widening = max(change.under / change.over, 1) if antialias else 1
            how = cubic_coeff_a if mode == "cubic" else None, widening, exclude_outside
            x = _interpolate(x.movedim(axis, -1), coordinates, *how).movedim(-1, axis)
        if crops:
            is_outside = (coordinates < 0) | (coordinates > change.old - 1)
            outside.append(is_outside.view(-1, *[1] * (x.ndim - 1 - axis)))
    for is_outside in outside:
        x = x.masked_fill(is_outside, extrapolation_value)
    if x.dtype != dtype:
        x = x.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    return x


@on_tensors("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    name = f"bi{mode}" if mode in ("linear", "cubic") else mode
    return F.grid_sample(x, grid.to(x.dtype), name, padding_mode, bool(align_corners))
