"""Tensors that are made from sizes."""

import math

import torch
from torch import Tensor

from meshfuse.onnx.host import Host, Place, as_number, axis_of, filled
from meshfuse.onnx.operators.table import Number, Numbers, Operand, TypeCode, on_tensors


@on_tensors("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Host | None = None, place: Place) -> Tensor:
    return filled(shape, Host((0.0,), (), torch.float32) if value is None else value, place)


@on_tensors("Range")
def steps(
    start: Operand, limit: Number, delta: Number, *, stash_type: int = 1, place: Place
) -> Tensor:
    first, dtype = as_number(start), place.convert(start.dtype)
    if not dtype.is_floating_point:
        last = torch.sym_max(first, limit) if delta > 0 else torch.sym_min(first, limit)
        return torch.arange(first, last, delta, dtype=dtype, device=place.device)
    count = max(math.ceil((limit - first) / delta), 0)
    return (torch.arange(count, dtype=torch.float64, device=place.device) * delta + first).to(dtype)


@on_tensors("EyeLike")
def eye_like(like: Tensor, *, dtype: TypeCode | None = None, k: int = 0, place: Place) -> Tensor:
    rows, columns = (torch.arange(size, device=like.device) for size in like.shape)
    return (rows[:, None] + k == columns).to(like.dtype if dtype is None else place.dtype(dtype))


@on_tensors("OneHot")
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    depth, indices = int(depth), indices.long().unsqueeze(-1)
    is_hot = torch.where(indices < 0, indices + depth, indices) == torch.arange(
        depth, device=indices.device
    )
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis_of(axis, is_hot.ndim))
