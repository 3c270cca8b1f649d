"""The functions that printed row programs call, where Triton's own differ from eager's.

Triton's interpreter has no libdevice, so there they are computed from their formulas in float64.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from meshfuse.kernels.activations import sigmoid
from meshfuse.kernels.runtime.limits import interpreting

__all__ = [
    "exp",
    "expm1",
    "log1p",
    "maximum",
    "minimum",
    "pow",
    "reduce_max",
    "reduce_min",
    "sigmoid",
    "sqrt",
    "tanh",
]

HAS_LIBDEVICE = tl.constexpr(not interpreting())


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The fast form loses a bit of accuracy each time that the argument doubles."""
    if PRECISE and HAS_LIBDEVICE:
        y = libdevice.exp(x)
    else:
        y = tl.exp(x)
    return y


@triton.jit
def sqrt(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        y = tl.sqrt_rn(x)
    else:
        y = tl.sqrt(x)
    return y


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    if HAS_LIBDEVICE:
        y = libdevice.expm1(x)
    else:
        y = (tl.exp(x.to(tl.float64)) - 1).to(x.dtype)
    return y


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if HAS_LIBDEVICE:
        y = libdevice.log1p(x)
    else:
        y = tl.log(x.to(tl.float64) + 1).to(x.dtype)
    return y


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if HAS_LIBDEVICE:
        y = libdevice.tanh(x)
    else:
        y = (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(x.dtype)
    return y


@triton.jit
def pow(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if HAS_LIBDEVICE:
        y = libdevice.pow(x, exponent)
    else:
        size = tl.exp(tl.log(tl.abs(x).to(tl.float64)) * exponent).to(x.dtype)
        sign = tl.where(exponent % 2 == 0, 1.0, tl.where(exponent % 1 == 0, -1.0, float("nan")))
        y = tl.where(exponent == 0, 1.0, tl.where(x < 0, sign * size, size))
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
    if HAS_LIBDEVICE:
        y = tl.reduce(x, AXIS, maximum)
    else:  # the interpreter would call `maximum` once for each element
        y = tl.where(tl.sum((x != x).to(tl.int32), AXIS) > 0, float("nan"), tl.max(x, AXIS))
    return y


@triton.jit
def reduce_min(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if HAS_LIBDEVICE:
        y = tl.reduce(x, AXIS, minimum)
    else:
        y = -1.0 * reduce_max(-1.0 * x, AXIS)
    return y
