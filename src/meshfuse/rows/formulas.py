"""Operators in terms of a row program's own, where PyTorch has no such formula or a slow one.

Each is keyed by the operator's name and takes its arguments. Autograd never sees inside them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshfuse.rows.program import UnsupportedError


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
            x = pick(x, bound if isinstance(bound, Tensor) else torch.full((), float(bound)))
    return x


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    squares = (centred * centred).sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _dot_products),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "tan": lambda x: x.sin() / x.cos(),
    "var": _variance,
}
