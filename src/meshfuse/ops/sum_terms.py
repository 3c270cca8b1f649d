"""The sum of a split linear's terms, which is rounded once. See `projection`."""

import functools

import torch
from torch import Tensor

from meshfuse.ops.projection import project
from meshfuse.ops.registration import fused_operator


@fused_operator(
    "(Tensor[] gathered, Tensor[] inputs, Tensor[] weights, Tensor? bias, ScalarType dtype)"
    " -> Tensor"
)
def sum_terms(
    gathered: list[Tensor],
    inputs: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """sum(gathered) + sum(x W^T) + bias, rounded once to `dtype`."""
    matmuls = [project(x, weight, None, 0) for x, weight in zip(inputs, weights, strict=True)]
    terms = [*gathered, *matmuls, *([] if bias is None else [bias])]
    return functools.reduce(torch.add, terms).to(dtype, copy=True)
