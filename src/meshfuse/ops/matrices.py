"""Tensors as the matrices that the kernels take."""

import math

from torch import Tensor


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width]."""
    if tensor.ndim == 1:
        return tensor.unsqueeze(0)
    return tensor.flatten(0, -2)


def with_shape(matrix: Tensor, shape: list[int]) -> Tensor:
    """[rows, width] as `shape`; a matrix stays itself, and no view."""
    return matrix if len(shape) == 2 else matrix.view(shape)


def dense_rows(matrix: Tensor) -> Tensor:
    """What the kernels read: any row stride, and a column stride of one."""
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def optional_rows(matrix: Tensor | None) -> Tensor | None:
    return None if matrix is None else dense_rows(matrix)


def as_table(operand: Tensor, features: int, batch: list[int]) -> Tensor:
    """[..., rows, *features] as [batch or 1, rows, width]. Missing axes have size one."""
    operand = operand[(None,) * (len(batch) + 1 + features - operand.ndim)]
    *leading, rows = operand.shape[: operand.ndim - features]
    width = math.prod(operand.shape[operand.ndim - features :])
    if all(size == 1 for size in leading):
        return operand.reshape(1, rows, width)
    whole = operand.expand(*batch, *operand.shape[len(batch) :])
    return whole.reshape(math.prod(batch), rows, width)
