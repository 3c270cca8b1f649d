"""Operators that move elements by their positions alone."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.internals import known_true
from meshfuse.onnx.host import Host, Place, as_tensor, axis_of, common_shape, filled
from meshfuse.onnx.operators.table import Number, Numbers, Operand, on_tensors

Shape = Sequence[int]

_TO_THE_END = 2**31 - 1  # exporters write this or more


def reshaped(shape: Shape, target: Numbers, allowzero: int) -> list[int]:
    """Where a size is zero, the one that is there stays."""
    return [
        shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(target)
    ]


def squeezed(shape: Shape, axes: Numbers | None) -> list[int]:
    if not axes:
        return [size for size in shape if size != 1]
    dropped = [axis_of(axis, len(shape)) for axis in axes]
    if any(shape[axis] != 1 for axis in dropped):
        raise RuntimeError(
            f"the axes {list(axes)} of the shape {list(shape)} are not all of size 1"
        )
    return [size for axis, size in enumerate(shape) if axis not in dropped]


def new_axes(rank: int, axes: Numbers) -> list[int]:
    return sorted([axis_of(axis, rank + len(axes)) for axis in axes])


def piece_sizes(length: int, sizes: Numbers | None, count: int) -> list[int]:
    if sizes:
        return list(sizes)
    most = (length + count - 1) // count
    return [most] * (count - 1) + [length - most * (count - 1)]


def slices(
    shape: Shape, starts: Numbers, ends: Numbers, axes: Numbers | None, steps: Numbers | None
) -> list[tuple[int, Any, Any, int]]:
    """Each axis with a start, an end and a step as Python reads them."""
    result = []
    for position, start in enumerate(starts):
        axis = axis_of(axes[position] if axes else position, len(shape))
        end, step = ends[position], steps[position] if steps else 1
        if step < 0:  # ONNX Runtime reads the largest integers as the end in this direction too
            start = max(start, -shape[axis])
            is_open = end < -shape[axis] or end == _TO_THE_END or end == 2**63 - 1
        else:
            is_open = end >= _TO_THE_END and end >= shape[axis]
        result.append((axis, start, None if is_open else end, step))
    return result


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    return x[(slice(None),) * axis + (key,)]


@on_tensors("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@on_tensors("Reshape")
def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, shape, allowzero))


@on_tensors("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@on_tensors("Squeeze")
def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    return x.reshape(squeezed(x.shape, axes))


@on_tensors("Unsqueeze")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    for axis in new_axes(x.ndim, axes):
        x = x.unsqueeze(axis)
    return x


@on_tensors("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    axes = list(range(x.ndim))
    order = axes[::-1] if perm is None else list(perm)
    if order == [0, 2, 3, 1]:
        # The keys of attention. Inductor's patterns take any last permutation of them for a swap
        # of two axes: given this one whole, they miss it, fail, or compute something else.
        return x.permute([0, 2, 1, 3]).transpose(-2, -1)
    return x if order == axes else x.permute(order)


@on_tensors("Concat")
def concatenate(*pieces: Tensor, axis: int) -> Tensor:
    return torch.cat(pieces, axis)


@on_tensors("Split")
def cut(
    x: Tensor, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Sequence[Tensor]:
    return torch.split(x, piece_sizes(x.shape[axis], split, num_outputs or outputs), axis)[:outputs]


@on_tensors("Slice")
def take_slices(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Tensor:
    for axis, start, end, step in slices(x.shape, starts, ends, axes, steps):
        if step < 0:  # position i is then at -1 - i
            x, start, end, step = x.flip(axis), -1 - start, None if end is None else -1 - end, -step
        is_whole = known_true(start == 0) and (end is None or known_true(end >= x.shape[axis]))
        if not (is_whole and step == 1):
            x = along(x, axis, slice(start, end, step))
    return x


@on_tensors("Expand")
def expand(x: Operand, shape: Numbers, *, place: Place) -> Tensor:
    full = common_shape([x.shape, shape])
    if isinstance(x, Host) and len(x.items) == 1:
        return filled(full, x, place)
    return as_tensor(x, place).expand(full)


@on_tensors("Tile")
def tile(x: Tensor, repeats: Numbers) -> Tensor:
    return x.repeat(list(repeats))


@on_tensors("Trilu")
def triangle(x: Tensor, k: Number = 0, *, upper: int = 1) -> Tensor:
    return torch.triu(x, k) if upper else torch.tril(x, k)


def pad_with(x: Tensor, before: Shape, after: Shape, value: float = 0) -> Tensor:
    """Along as many last axes as there are sizes."""
    sizes = [size for axis in range(len(before)) for size in (before[-1 - axis], after[-1 - axis])]
    if any(size > 0 for size in sizes):  # first, since a cut may reach into the other side's pad
        x = F.pad(x, [max(size, 0) for size in sizes], value=value)
    return F.pad(x, [min(size, 0) for size in sizes]) if any(size < 0 for size in sizes) else x


def _pad_from_inside(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    length = x.shape[axis]
    positions = torch.arange(-before, length + after, device=x.device)
    if mode == "wrap":
        positions = positions % length
    elif mode == "reflect" and length > 1:
        positions = length - 1 - (positions % (2 * length - 2) - (length - 1)).abs()
    return x.index_select(axis, positions.clamp(0, length - 1))


@on_tensors("Pad")
def pad(
    x: Tensor,
    pads: Numbers,
    value: Number = None,
    axes: Numbers | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    chosen = list(range(x.ndim)) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    if len(pads) != 2 * len(chosen):
        raise RuntimeError(f"{len(pads)} pads do not fit {len(chosen)} axes")
    before, after = [0] * x.ndim, [0] * x.ndim
    for position, axis in enumerate(chosen):
        before[axis], after[axis] = pads[position], pads[position + len(chosen)]
    if mode == "constant":
        return pad_with(x, before, after, 0 if value is None else value)
    x = pad_with(x, [min(size, 0) for size in before], [min(size, 0) for size in after])
    for axis in chosen:
        if before[axis] > 0 or after[axis] > 0:
            x = _pad_from_inside(x, axis, max(before[axis], 0), max(after[axis], 0), mode)
    return x


@on_tensors("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@on_tensors("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
