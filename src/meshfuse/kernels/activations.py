"""Activations and their slopes on float32 tiles."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
# The tanh form of GELU is z * sigmoid(GELU_LINEAR * z + GELU_CUBIC * z^3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def sigmoid(z: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        gate = tl.div_rn(1.0, 1.0 + tl.exp(-z))
    else:
        # Two special-function instructions. Unlike tanh.approx, it is right in the tails.
        root = tl.rsqrt(1.0 + tl.exp2(z * -LOG2_E))
        gate = root * root
    return gate


@triton.jit
def normal_cdf(z: tl.tensor) -> tl.tensor:
    """With one special-function instruction, where `erf` would spill registers.

    The polynomial is a minimax fit to the logarithm of the tail, and falls for all distances. The
    error is 1.5e-7. Relative to the tail, it is 1.2e-5 up to a distance of 4 and 4e-4 up to 6.
    """
    x = tl.abs(z)
    high = -5.13110293e-4 + x * (-3.89293966e-5 + x * (1.05204731e-5 + x * -6.05504543e-7))
    low = -0.459102549 + x * (-5.2841548e-2 + x * (7.56905068e-3 + x * high))
    tail = tl.exp2(-1.0 + x * (-1.15111548 + x * low))
    return tl.where(z < 0.0, tail, 1.0 - tail)


@triton.jit
def activate(
    z: tl.tensor, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return act(z) and act'(z). The compiler drops whichever the caller does not use."""
    if ACTIVATION == "relu":
        value = tl.where(z < 0.0, 0.0, z)  # tl.maximum would swallow NaN
        slope = tl.where(z <= 0.0, 0.0, 1.0)
    elif ACTIVATION == "silu":
        gate = sigmoid(z, PRECISE)
        value = z * gate
        slope = gate + value * (1.0 - gate)
    elif ACTIVATION == "gelu":
        bell = tl.exp2(z * z * (-0.5 * LOG2_E))
        gate = 0.5 + 0.5 * tl.erf(z * SQRT_HALF) if PRECISE else normal_cdf(z)
        value = z * gate
        slope = gate + z * NORMAL_PEAK * bell
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        gate = sigmoid(z * (GELU_LINEAR + GELU_CUBIC * z * z), PRECISE)
        value = z * gate
        slope = gate + value * (1.0 - gate) * (GELU_LINEAR + 3.0 * GELU_CUBIC * z * z)
    return value, slope


@triton.jit
def through_activation(
    grad: tl.tensor, z: tl.tensor, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return grad * act'(z) and act(z)."""
    value, slope = activate(z, ACTIVATION, PRECISE)
    # ReLU selects, as in eager: an infinite gradient times zero would be NaN.
    return tl.where(slope > 0, grad, 0.0) if ACTIVATION == "relu" else grad * slope, value
