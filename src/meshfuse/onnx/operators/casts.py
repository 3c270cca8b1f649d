"""Conversions between element types."""

from typing import Literal

import torch
from torch import Tensor

from meshfuse.onnx.dtypes import DTYPES
from meshfuse.onnx.host import Place
from meshfuse.onnx.operators.table import Operand, TypeCode, on_tensors

Rounding = Literal["up", "down", "nearest"]

_EXPONENT_BIAS = 127
_NAN_EXPONENT = 255


def _to_power_of_two(x: Tensor, saturate: int, rounding: Rounding) -> Tensor:
    """float8_e8m0fnu, which is float32's exponent alone."""
    bits = x.float().abs().view(torch.int32)
    carry = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[rounding]
    exponent = ((bits.long() + carry) >> 23).clamp_max(_NAN_EXPONENT - bool(saturate))
    is_nan = x.isnan() if saturate else x.isnan() | (x.abs() < 2.0**-_EXPONENT_BIAS)
    return exponent.masked_fill(is_nan, _NAN_EXPONENT).to(torch.uint8).view(torch.float8_e8m0fnu)


def _to_float8(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    x, limits = x.float(), torch.finfo(dtype)
    if saturate:
        return x.clamp(limits.min, limits.max).to(dtype)
    if dtype == torch.float8_e4m3fn:  # which PyTorch may saturate; 464 still rounds to 448
        x = torch.where(x.abs() > 464, torch.nan, x)
    return x.to(dtype)


def _convert(x: Tensor, dtype: torch.dtype, saturate: int, rounding: Rounding) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == torch.float8_e8m0fnu:
        return _to_power_of_two(x, saturate, rounding)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _to_float8(x, dtype, saturate)
    return x.to(dtype)


@on_tensors("Cast")
def cast(
    x: Tensor, *, to: TypeCode, saturate: int = 1, round_mode: Rounding = "up", place: Place
) -> Tensor:
    return _convert(x, place.dtype(to), saturate, round_mode)


@on_tensors("CastLike")
def cast_like(
    x: Tensor, like: Operand, *, saturate: int = 1, round_mode: Rounding = "up", place: Place
) -> Tensor:
    return _convert(x, place.convert(like.dtype), saturate, round_mode)


@on_tensors("BitCast")
def reinterpret(x: Tensor, *, to: TypeCode) -> Tensor:
    return x.view(DTYPES[to])
