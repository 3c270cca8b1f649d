"""The functions that printed row programs call, where Triton's own differ from eager's."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as cuda_libdevice

from meshfuse.kernels.activations import LOG2_E, SQRT_HALF, normal_cdf, sigmoid
from meshfuse.kernels.runtime.limits import interpreting

__all__ = [
    "div",
    "exp",
    "expm1",
    "libdevice",
    "log1p",
    "maximum",
    "minimum",
    "ndtr",
    "reduce_max",
    "reduce_min",
    "sigmoid",
    "sqrt",
    "tanh",
]


class _InterpretedLibdevice:
    """Triton's interpreter has no libdevice. Its tiles are NumPy arrays, which PyTorch can take."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = torch.round if name == "rint" else getattr(torch, name)

        def call(*tiles: tl.tensor) -> Any:
            result: Any = sum(tiles)  # a new tile of the right shape
            result.handle.data = function(*(torch.tensor(t.handle.data) for t in tiles)).numpy()
            return result

        return call


IS_COMPILED = tl.constexpr(not interpreting())
libdevice: Any = _InterpretedLibdevice() if interpreting() else cuda_libdevice


@triton.jit
def div(a: tl.tensor, b: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Triton's `/` is off by up to two bits, even where the quotient is a whole number."""
    if PRECISE:
        y = tl.div_rn(a, b)
    else:
        y = a / b
    return y


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The fast form loses a bit of accuracy each time that the argument doubles."""
    if PRECISE:
        y = libdevice.exp(x)
    elif x.dtype == tl.float64:
        y = tl.exp(x)
    else:
        y = tl.exp2(x * LOG2_E)
    return y


@triton.jit
def expm1(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The fast form takes a short series near zero, where subtracting one would lose digits."""
    if PRECISE or x.dtype == tl.float64:
        y = libdevice.expm1(x)
    else:
        y = tl.where(tl.abs(x) < 1 / 32, x * (1.0 + x * (0.5 + x * (1 / 6))), exp(x, False) - 1.0)
    return y


@triton.jit
def log1p(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE or x.dtype == tl.float64:
        y = libdevice.log1p(x)
    else:
        large = libdevice.fast_logf(1.0 + x) if IS_COMPILED else tl.log(1.0 + x)
        y = tl.where(tl.abs(x) < 1 / 32, x * (1.0 + x * (-0.5 + x * (1 / 3))), large)
    return y


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE or x.dtype == tl.float64:
        y = libdevice.tanh(x)
    else:
        large = 1.0 - 2.0 * sigmoid(-2.0 * x, False)
        y = tl.where(tl.abs(x) < 1 / 16, x * (1.0 - x * x * (1 / 3)), large)
    return y


@triton.jit
def ndtr(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The normal distribution's cumulative probability."""
    if PRECISE or x.dtype == tl.float64:
        y = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
    else:
        y = normal_cdf(x)
    return y


@triton.jit
def sqrt(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        y = tl.sqrt_rn(x)
    else:
        y = tl.sqrt(x)
    return y


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def reduce_max(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if any element is, which `tl.max` would pass over."""
    if IS_COMPILED:
        y = tl.reduce(x, AXIS, maximum)
    else:  # the interpreter would call `maximum` once for each element
        y = tl.where(tl.sum((x != x).to(tl.int32), AXIS) > 0, float("nan"), tl.max(x, AXIS))
    return y


@triton.jit
def reduce_min(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if IS_COMPILED:
        y = tl.reduce(x, AXIS, minimum)
    else:
        y = -1.0 * reduce_max(-1.0 * x, AXIS)
    return y
