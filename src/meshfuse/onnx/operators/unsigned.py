"""Unsigned integers of more than 8 bits, for which PyTorch has casts but no arithmetic."""

import torch
from torch import Tensor

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_TOP_BIT = -(2**63)


def signed(x: Tensor) -> Tensor:
    """The same low bits in a dtype that has arithmetic."""
    return x.to(torch.int64) if x.dtype in WIDE_UNSIGNED else x


def sortable(x: Tensor) -> Tensor:
    """Values in the same order, in a dtype that has comparisons."""
    return signed(x) ^ _TOP_BIT if x.dtype == torch.uint64 else signed(x)


def from_sortable(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in WIDE_UNSIGNED:
        return x
    return (x ^ _TOP_BIT if dtype == torch.uint64 else x).to(dtype)


def _halved(bits: Tensor) -> Tensor:
    return (bits >> 1) & ~_TOP_BIT


def shifted_right(bits: Tensor, by: Tensor) -> Tensor:
    """Of 64 bits, with zeros coming in."""
    return torch.where(by == 0, bits, _halved(bits) >> (by - 1))


def quotient(a: Tensor, b: Tensor) -> Tensor:
    """Of the bits that `signed` gives. Half of `a` is positive, and doubling loses at most one."""
    estimate = torch.where(b < 0, 0, (_halved(a) // b) << 1)
    return estimate + (((a - estimate * b) ^ _TOP_BIT) >= (b ^ _TOP_BIT))
