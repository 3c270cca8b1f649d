"""Random tensors. The draws are PyTorch's, so `torch.manual_seed` stands in for `seed`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfuse.onnx.host import Place
from meshfuse.onnx.operators.table import TypeCode, on_tensors


@on_tensors("RandomNormal")
def normal(
    *,
    shape: Sequence[int],
    dtype: TypeCode = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    place: Place,
) -> Tensor:
    return torch.randn(shape, dtype=place.dtype(dtype), device=place.device) * scale + mean


@on_tensors("RandomNormalLike")
def normal_like(
    like: Tensor,
    *,
    dtype: TypeCode | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    place: Place,
) -> Tensor:
    kind = like.dtype if dtype is None else place.dtype(dtype)
    return torch.randn(like.shape, dtype=kind, device=like.device) * scale + mean


@on_tensors("RandomUniform")
def uniform(
    *,
    shape: Sequence[int],
    dtype: TypeCode = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0.0,
    place: Place,
) -> Tensor:
    return torch.rand(shape, dtype=place.dtype(dtype), device=place.device) * (high - low) + low


@on_tensors("RandomUniformLike")
def uniform_like(
    like: Tensor,
    *,
    dtype: TypeCode | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0.0,
    place: Place,
) -> Tensor:
    kind = like.dtype if dtype is None else place.dtype(dtype)
    return torch.rand(like.shape, dtype=kind, device=like.device) * (high - low) + low
