"""Tensors as the matrices that the kernels take."""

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
