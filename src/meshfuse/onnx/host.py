"""Small arrays of Python numbers, in which shape arithmetic is done.

Under `torch.compile` the numbers are symbolic, so a `Reshape` to a computed shape reads no tensor
and the graph stays whole. Dynamo traces this file and `operators`: they use plain Python only.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.onnx.dtypes import DTYPES, FLOATS
from meshfuse.onnx.errors import ModelError

MAX_ITEMS = 4096


class Host(NamedTuple):
    items: tuple[Any, ...]  # in row-major order
    shape: tuple[int, ...]
    dtype: torch.dtype


class Place(NamedTuple):
    """Where a module is, and the dtype of all its floats if it was converted to one."""

    device: torch.device
    floats: torch.dtype | None

    def convert(self, dtype: torch.dtype) -> torch.dtype:
        return self.floats if self.floats is not None and dtype in FLOATS else dtype

    def dtype(self, code: int) -> torch.dtype:
        return self.convert(DTYPES[code])


def as_tensor(value: Tensor | Host, place: Place) -> Tensor:
    if not isinstance(value, Host):
        return value
    if len(value.items) == 1:
        return filled(value.shape, value, place)
    dtype = place.convert(value.dtype)
    return torch.tensor(value.items, dtype=dtype, device=place.device).reshape(value.shape)


def row_major(x: Tensor) -> Tensor:
    """With no call where none is needed, so that the rules see what is returned."""
    return x if x.is_contiguous() else x.contiguous()


def filled(shape: Sequence[int], value: Host, place: Place) -> Tensor:
    """A tensor of `value`'s one item. Zeros are spelled so that the rules know a sum's start."""
    dtype, number = place.convert(value.dtype), value.items[0]
    if dtype != value.dtype:
        number = rounded(number, dtype)
    if number == 0:
        return torch.zeros(shape, dtype=dtype, device=place.device)
    return torch.full(shape, number, dtype=dtype, device=place.device)


def as_numbers(value: Tensor | Host) -> Sequence[Any]:
    return value.items if isinstance(value, Host) else value.reshape(-1).tolist()


def as_number(value: Tensor | Host) -> Any:
    return value.items[0] if isinstance(value, Host) else value.item()


def rounded(number: float, dtype: torch.dtype) -> float:
    """To the precision of `dtype`, by Veltkamp's splitting, which symbolic floats can do too."""
    if dtype == torch.float64:
        return number
    limits = torch.finfo(dtype)
    if abs(number) > limits.max:
        return math.inf if number > 0 else -math.inf
    spread = number * (limits.eps * 2.0**52 + 1)
    return spread - (spread - number)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise ModelError(f"shape arithmetic on {count} numbers is past the limit of {MAX_ITEMS}")


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def picked(source: Host, offsets: Sequence[Sequence[int]], shape: Sequence[int]) -> Host:
    """The items at every sum of one offset for each axis."""
    check_count(math.prod(shape))
    positions = [0]
    for along in offsets:
        positions = [position + offset for position in positions for offset in along]
    return Host(tuple([source.items[at] for at in positions]), tuple(shape), source.dtype)


def offsets_of(shape: Sequence[int]) -> list[list[int]]:
    """For `picked`, to take every item."""
    steps = strides_of(shape)
    return [[at * steps[axis] for at in range(size)] for axis, size in enumerate(shape)]


def common_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max([len(shape) for shape in shapes])
    common = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1 and common[axis] != 1 and common[axis] != size:
                raise RuntimeError(f"the shapes {[list(s) for s in shapes]} do not broadcast")
            common[axis] = common[axis] if size == 1 else size
    return tuple(common)


def broadcast(source: Host, shape: tuple[int, ...]) -> Host:
    if source.shape == shape:
        return source
    check_count(math.prod(shape))
    offsets = offsets_of((1,) * (len(shape) - len(source.shape)) + source.shape)
    repeated = [o * shape[axis] if len(o) == 1 else o for axis, o in enumerate(offsets)]
    return picked(source, repeated, shape)
