"""Functions of real numbers that Inductor computes less accurately than NumPy, spelled from others.

It rounds a quotient before taking the floor, so that 1 // 0.1 is 10 and not 9, and on a CPU it
loses the digits of `expm1` and `arctanh` near zero.
"""

import operator
from collections.abc import Callable

import torch

from meshfuse.arraycontext.tracing import Value, call


def _rest(x: Value, divisor: Value) -> tuple[Value, Value]:
    """The exact rest of a division towards zero, and whether the floor is one lower than that."""
    rest = call(torch.fmod, x, divisor)
    return rest, call(operator.lt, call(operator.mul, rest, call(torch.sign, divisor)), 0)


def _remainder(x: Value, divisor: Value) -> Value:
    rest, is_lower = _rest(x, divisor)
    rest = call(torch.where, is_lower, call(operator.add, rest, divisor), rest)
    return call(torch.copysign, rest, divisor)  # for a zero


def _floor_divide(x: Value, divisor: Value) -> Value:
    rest, is_lower = _rest(x, divisor)
    whole = call(torch.round, call(operator.truediv, call(operator.sub, x, rest), divisor))
    floor = call(torch.where, is_lower, call(operator.sub, whole, 1), whole)
    quotient, by_zero = call(operator.truediv, x, divisor), call(operator.eq, divisor, 0)
    return call(torch.where, by_zero, quotient, call(torch.copysign, floor, quotient))


def _expm1(x: Value) -> Value:
    ratio = call(torch.tanh, call(operator.mul, x, 0.5))  # (exp(x) - 1) / (exp(x) + 1)
    return call(operator.mul, ratio, call(operator.add, call(torch.exp, x), 1))


def _arctanh(x: Value) -> Value:
    logarithms = call(torch.log1p, x), call(torch.log1p, call(torch.neg, x))
    return call(operator.mul, call(operator.sub, *logarithms), 0.5)


REAL_FORMULAS: dict[str, Callable[..., Value]] = {
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "expm1": _expm1,
    "arctanh": _arctanh,
}
