"""Widths that are a multiple of 8, which tensor cores and 128-bit accesses need."""

import torch.nn.functional as F
from torch import Tensor


def aligned(width: int) -> int:
    return -(-width // 8) * 8


def padded(tensor: Tensor, axis: int = -1) -> Tensor:
    extra = aligned(tensor.shape[axis]) - tensor.shape[axis]
    return F.pad(tensor, [0, 0] * (-1 - axis) + [0, extra]) if extra else tensor
