"""Operators in terms of a row program's own, where PyTorch has no such formula or a slow one.

Each is keyed by the operator's name and takes its arguments. Autograd never sees inside them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshfuse.rows.program import UnsupportedError

# The tanh form of GELU is x * sigmoid(_GELU_LINEAR * x + _GELU_CUBIC * x^3).
_GELU_LINEAR = 2 * (2 / math.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _dot_products(left: Tensor, right: Tensor) -> Tensor:
    """A matmul of which one side is a vector, as `einsum` makes of a dot product for each head."""
    if right.ndim == 1:
        return (left * right).sum(-1)
    if 1 not in (*left.shape[-2:], right.shape[-1]):
        raise UnsupportedError("it multiplies matrices")
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, pick in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            is_number = not isinstance(bound, Tensor)
            x = pick(x, torch.full((), float(bound), dtype=torch.float64) if is_number else bound)
    return x


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    squares = (centred * centred).sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _remainder(x: Tensor, divisor: Any) -> Tensor:
    """It has the divisor's sign, where `fmod` has that of `x`."""
    rest = torch.fmod(torch.as_tensor(x), divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _floor_divide(x: Tensor, divisor: Any) -> Tensor:
    return ((x - _remainder(x, divisor)) / divisor).round()


def _rounded_quotient(x: Tensor, divisor: Any, rounding_mode: str) -> Tensor:
    return _floor_divide(x, divisor) if rounding_mode == "floor" else (x / divisor).trunc()


def _round(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals > 0 else (x / scale).round() * scale


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * torch.ops.aten.special_ndtr(x)
    return x * torch.sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        return grad * (
            torch.ops.aten.special_ndtr(x) + x * (square * -0.5).exp() * (2 * math.pi) ** -0.5
        )
    gate = torch.sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * square))
    return grad * (gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * square))


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, grad, grad * torch.sigmoid(x * beta))


def _is_negative(x: Tensor) -> Tensor:
    return torch.copysign(torch.ones(()), x) < 0


FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _dot_products),
    "bitwise_xor": lambda a, b: (a | b) & ~(a & b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "div": _rounded_quotient,
    "floor_divide": _floor_divide,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "relu": lambda x: _clamp(x, 0),
    "remainder": _remainder,
    "round": _round,
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "signbit": _is_negative,
    "softplus_backward": _softplus_backward,
    "var": _variance,
}
