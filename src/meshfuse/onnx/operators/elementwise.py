"""Arithmetic, comparisons and logic.

A constant of one element reaches PyTorch as a Python number, which is how the rules know a scale,
an exponent or an epsilon.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from meshfuse.onnx.host import Host, Place, as_tensor
from meshfuse.onnx.operators import unsigned
from meshfuse.onnx.operators.table import Operand, on_tensors
from meshfuse.onnx.operators.unsigned import WIDE_UNSIGNED, from_sortable, signed, sortable

Binary = Callable[[Any, Any], Tensor]


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return function(x)

    return apply


for _name in (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg "
    "Reciprocal Round Sin Sinh Sqrt Tan Tanh"
).split():
    on_tensors(_name)(_unary(getattr(torch, _name.lower())))


@on_tensors("Abs")
def absolute(x: Tensor) -> Tensor:
    return x.abs() if x.dtype.is_signed else x


@on_tensors("Sign")
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.dtype.is_signed else (x != 0).to(x.dtype)


@on_tensors("Not", "BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return (~signed(x)).to(x.dtype)


@on_tensors("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.float() if x.itemsize == 1 else x
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def _operands(a: Operand, b: Operand, place: Place) -> tuple[Any, Any]:
    """Two tensors, or one and a number."""
    if isinstance(b, Host) and len(b.items) == 1:
        return _with_rank(as_tensor(a, place), len(b.shape)), b.items[0]
    if isinstance(a, Host) and len(a.items) == 1:
        return a.items[0], _with_rank(as_tensor(b, place), len(a.shape))
    return as_tensor(a, place), as_tensor(b, place)


def _arithmetic(function: Binary, on_unsigned: Binary | None = None) -> Callable[..., Tensor]:
    def apply(a: Operand, b: Operand, *, place: Place) -> Tensor:
        if a.dtype in WIDE_UNSIGNED:
            bits = signed(as_tensor(a, place)), signed(as_tensor(b, place))
            return (function if on_unsigned is None else on_unsigned)(*bits).to(a.dtype)
        if isinstance(a, Host) or isinstance(b, Host):
            return function(*_operands(a, b, place))
        return function(a, b)

    return apply


def _comparison(function: Binary) -> Callable[..., Tensor]:
    def apply(a: Operand, b: Operand, *, place: Place) -> Tensor:
        if a.dtype in WIDE_UNSIGNED:
            return function(sortable(as_tensor(a, place)), sortable(as_tensor(b, place)))
        return function(*_operands(a, b, place))

    return apply


def _divide(a: Any, b: Any) -> Tensor:
    if (a if isinstance(a, Tensor) else b).is_floating_point():
        return a / b
    return torch.div(a if isinstance(a, Tensor) else b.new_full((), a), b, rounding_mode="trunc")


def _logical(function: Binary) -> Callable[..., Tensor]:
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return function(signed(a), signed(b)).to(a.dtype)

    return apply


on_tensors("Add")(_arithmetic(operator.add))
on_tensors("Sub")(_arithmetic(operator.sub))
on_tensors("Mul")(_arithmetic(operator.mul))
on_tensors("Div")(_arithmetic(_divide, unsigned.quotient))
on_tensors("And", "BitwiseAnd")(_logical(operator.and_))
on_tensors("Or", "BitwiseOr")(_logical(operator.or_))
on_tensors("Xor", "BitwiseXor")(_logical(operator.xor))

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
for _name, _function in COMPARISONS.items():
    on_tensors(_name)(_comparison(_function))


def _whole_power(base: Tensor, by: Tensor | int) -> Tensor:
    """A negative power is truncated towards zero, so only the powers of 1 and -1 are not zero.

    PyTorch refuses to raise integers to a negative number, so only the parity is passed on.
    """
    if isinstance(by, Tensor):
        return torch.where(by < 0, (base.abs() == 1) * base ** (by & 1), base ** by.clamp_min(0))
    return (base.abs() == 1) * base ** (by % 2) if by < 0 else base**by


@on_tensors("Pow")
def power(base: Tensor, exponent: Operand, *, place: Place) -> Tensor:
    base, by = _operands(base, exponent, place)
    if isinstance(by, Tensor):
        by = by.to(base.dtype) if base.is_floating_point() and not by.is_floating_point() else by
        by = signed(by)
    if not base.is_floating_point() and exponent.dtype.is_floating_point:
        return (base.double() ** by).to(base.dtype)
    result = base**by if base.is_floating_point() else _whole_power(base, by)
    return result if result.dtype == base.dtype else result.to(base.dtype)


@on_tensors("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype in WIDE_UNSIGNED:
        return (signed(a) - unsigned.quotient(signed(a), signed(b)) * signed(b)).to(a.dtype)
    if fmod:
        return torch.fmod(a, b)
    return torch.remainder(a, b).copysign(b) if a.is_floating_point() else torch.remainder(a, b)


@on_tensors("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    if direction == "LEFT":
        return (signed(x) << signed(by)).to(x.dtype)
    if x.dtype in WIDE_UNSIGNED:
        return unsigned.shifted_right(signed(x), signed(by)).to(x.dtype)
    return x >> by


def _extreme(function: Binary) -> Callable[..., Tensor]:
    def apply(first: Tensor, *others: Tensor) -> Tensor:
        result = sortable(first)
        for other in others:
            result = function(result, sortable(other))
        return from_sortable(result, first.dtype)

    return apply


on_tensors("Max")(_extreme(torch.maximum))
on_tensors("Min")(_extreme(torch.minimum))


@on_tensors("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        first = first + other
    return first


@on_tensors("Mean")
def mean(*terms: Tensor) -> Tensor:
    return total(*terms) / len(terms)


@on_tensors("Where")
def where(condition: Tensor, x: Operand, y: Tensor, *, place: Place) -> Tensor:
    if isinstance(x, Host) and x.items == (0,) and y.is_floating_point():
        return torch.where(_with_rank(condition, len(x.shape)), 0.0, y)  # as `attention` reads it
    x = as_tensor(x, place)
    if x.dtype in WIDE_UNSIGNED:
        return torch.where(condition, signed(x), signed(y)).to(x.dtype)
    return torch.where(condition, x, y)


@on_tensors("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Before opset 11 the bounds were attributes.

    A bound that is left out is the dtype's largest finite value, so infinities are clipped too.
    """
    if x.is_floating_point():
        limits = torch.finfo(x.dtype)
        min, max = limits.min if min is None else min, limits.max if max is None else max
    low, high = (sortable(b) if isinstance(b, Tensor) else b for b in (min, max))
    result = sortable(x) if low is None else sortable(x).clamp_min(low)
    return from_sortable(result if high is None else result.clamp_max(high), x.dtype)
