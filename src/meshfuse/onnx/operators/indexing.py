"""Gathers and scatters. ONNX's indices count from the end where they are negative.

Whole rows are gathered by `x[index]` and summed by `index_add`, which the rules know.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from meshfuse.onnx.host import Host, Place, as_tensor, axis_of
from meshfuse.onnx.operators.layout import along
from meshfuse.onnx.operators.table import Operand, on_tensors

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _wrapped(indices: Tensor, length: int) -> Tensor:
    return torch.where(indices < 0, indices + length, indices)


def _repeated_vector(indices: Tensor, data: Tensor, axis: int) -> Tensor | None:
    """The vector that `indices` is an expansion of, if it then addresses whole rows of `data`."""
    for other in range(data.ndim):
        is_repeated = indices.stride(other) == 0 or indices.shape[other] == 1
        if other != axis and not (is_repeated and indices.shape[other] == data.shape[other] != 0):
            return None
    return indices[(0,) * axis + (slice(None),) + (0,) * (data.ndim - axis - 1)]


def _repeated(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - axis - 1)).expand(like.shape)


@on_tensors("Gather")
def gather(data: Tensor, indices: Operand, *, axis: int = 0, place: Place) -> Tensor:
    axis = axis_of(axis, data.ndim)
    if isinstance(indices, Host) and not indices.shape:
        return data.select(axis, indices.items[0])
    indices = as_tensor(indices, place)
    if indices.ndim == 0:  # which PyTorch would read on the host
        return along(data, axis, indices.unsqueeze(0)).squeeze(axis)
    return along(data, axis, indices)


@on_tensors("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.ndim)
    if (vector := _repeated_vector(indices, data, axis)) is not None:
        return along(data, axis, vector)
    return torch.gather(data, axis, _wrapped(indices, data.shape[axis]))


@on_tensors("GatherND")
def gather_slices(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.ndim == 1:
        return gather_slices(data, indices[None])[0]
    key = [
        torch.arange(data.shape[axis], device=data.device).view(
            -1, *[1] * (indices.ndim - 2 - axis)
        )
        for axis in range(batch_dims)
    ]
    return data[(*key, *[indices[..., column] for column in range(indices.shape[-1])])]


@on_tensors("ScatterElements", "Scatter")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    axis = axis_of(axis, data.ndim)
    vector = None if reduction == "none" else _repeated_vector(indices, data, axis)
    if vector is None:
        indices = _wrapped(indices, data.shape[axis])
    elif reduction == "add":
        return data.index_add(axis, _wrapped(vector, data.shape[axis]), updates)
    else:
        indices = _repeated(_wrapped(vector, data.shape[axis]), updates, axis)
    if reduction == "none":
        return data.scatter(axis, indices, updates)
    return data.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@on_tensors("ScatterND")
def scatter_slices(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    if depth == 0:  # each update is of the whole tensor
        first = indices.new_zeros((*indices.shape[:-1], 1))
        return scatter_slices(data[None], first, updates, reduction=reduction)[0]
    if indices.ndim != 2:
        indices, updates = (
            indices.reshape(count, depth),
            updates.reshape(count, *data.shape[depth:]),
        )
    key = [indices[:, column] for column in range(depth)]
    if depth == 1 and reduction == "add":
        return data.index_add(0, _wrapped(key[0], data.shape[0]), updates)
    if depth == 1 and reduction != "none":
        rows = _repeated(_wrapped(key[0], data.shape[0]), updates, 0)
        return data.scatter_reduce(0, rows, updates, _REDUCTIONS[reduction])
    if reduction in ("none", "add"):
        return data.index_put(tuple(key), updates, accumulate=reduction == "add")
    numbers = torch.arange(math.prod(data.shape[:depth]), device=data.device)
    rows = numbers.view(data.shape[:depth])[tuple(key)].view(count, *[1] * (updates.ndim - 1))
    flat = data.flatten(0, depth - 1)
    reduced = flat.scatter_reduce(0, rows.expand_as(updates), updates, _REDUCTIONS[reduction])
    return reduced.view(data.shape)


@on_tensors("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return torch.nonzero(x).T


@on_tensors("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    positions = torch.nonzero(condition)[:, 0]
    return x.flatten()[positions] if axis is None else x.index_select(axis, positions)
