"""NumPy's universal functions on values, with NumPy's rules for the result's dtype."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshfuse.arraycontext.accurate import REAL_FORMULAS
from meshfuse.arraycontext.tracing import Value, call, example

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
_NAMES += "float16 float32 float64 complex64 complex128".split()
_SHORT = "int8 int16 int32 uint8 uint16 uint32".split()
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}

# A dtype, or the type of a Python number, which takes the precision of the other operands.
Kind = np.dtype[Any] | type

# These take a Python number on either side.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "float_power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(torch, name)
    for name in "sin cos tan sinh cosh tanh exp expm1 exp2 log log10 log2 log1p logaddexp "
    "logaddexp2 hypot sqrt square floor ceil trunc signbit copysign nextafter lcm gcd fmod "
    "maximum minimum fmax fmin isnan isinf isfinite deg2rad rad2deg logical_and logical_or "
    "logical_xor logical_not bitwise_and bitwise_or bitwise_xor".split()
}
_FUNCTIONS |= {
    f"arc{name}": getattr(torch, f"a{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()
}
_FUNCTIONS |= {
    "absolute": torch.abs,
    "fabs": torch.abs,
    "negative": torch.neg,
    "invert": torch.bitwise_not,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "conjugate": torch.conj_physical,
    "degrees": torch.rad2deg,
    "radians": torch.deg2rad,
    "rint": torch.round,
}


def _keeping_nan(x: Value, result: Value) -> Value:
    return call(torch.where, call(torch.isnan, x), x, result)


def _cube_root(x: Value) -> Value:
    return call(torch.copysign, call(operator.pow, call(torch.abs, x), 1 / 3), x)


# Where PyTorch has no function, or one that treats NaN or integers differently.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "positive": lambda x: x,
    "reciprocal": lambda x: call("to", call(torch.reciprocal, x), example(x).dtype),
    "sign": lambda x: _keeping_nan(x, call(torch.sgn, x)),
    "heaviside": lambda x, at_zero: _keeping_nan(x, call(torch.heaviside, x, at_zero)),
    "cbrt": _cube_root,
}
UFUNCS = frozenset(getattr(np, name) for name in (*_OPERATORS, *_FUNCTIONS, *_FORMULAS))

# The operand that leaves the other as it is. Python's `sum` starts from one of them.
_NEUTRAL = {"add": 0, "multiply": 1}


def torch_dtype(dtype: Any) -> torch.dtype:
    if (found := _TORCH_DTYPES.get(np.dtype(dtype))) is None:
        raise TypeError(f"PyTorch has no dtype for NumPy's {np.dtype(dtype)}")
    return found


def _full(shape: Sequence[int], number: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    return torch.full(shape, number, dtype=dtype, device=device)


def filled(shape: Sequence[int], number: Any, dtype: Any, device: torch.device) -> Value:
    return call(_full, tuple(shape), cast(number, np.dtype(dtype)), torch_dtype(dtype), device)


def cast(operand: Any, dtype: np.dtype[Any]) -> Any:
    """A value in that dtype, or a number as the Python type that stands for it."""
    if not isinstance(operand, Value):
        return _PYTHON_TYPES[dtype.kind](operand)
    wanted = torch_dtype(dtype)
    return operand if example(operand).dtype == wanted else call("to", operand, wanted)


def as_values(operands: Sequence[Any], dtypes: Sequence[np.dtype[Any]], device: Any) -> list[Value]:
    return [
        cast(operand, dtype) if isinstance(operand, Value) else filled((), operand, dtype, device)
        for operand, dtype in zip(operands, dtypes, strict=True)
    ]


def common_dtype(kinds: Sequence[Kind]) -> np.dtype[Any]:
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


@functools.lru_cache(maxsize=None, typed=True)  # typed: NumPy takes `float` and float64 for equal
def _operand_dtypes(ufunc: np.ufunc, *kinds: Kind) -> tuple[np.dtype[Any], ...]:
    if all(isinstance(kind, type) for kind in kinds):
        counts = ufunc in (np.add, np.subtract, np.negative)  # in Python, True + True is 2
        kinds = tuple(np.dtype(int if counts and kind is bool else kind) for kind in kinds)
    kinds = tuple(np.dtype(bool) if kind is bool else kind for kind in kinds)
    *dtypes, result = ufunc.resolve_dtypes((*kinds, None))
    if result.kind == "b" and any(kind is int for kind in kinds):  # which may not fit a short type
        return tuple(np.dtype(int) if each.name in _SHORT else each for each in dtypes)
    return tuple(dtypes)


def apply(ufunc: np.ufunc, operands: Sequence[Any], kinds: Sequence[Kind]) -> Value:
    """`operands` are values and numbers, with at least one value."""
    is_power = ufunc is np.power and all(kind is int for kind in kinds)
    if is_power and (isinstance(operands[1], Value) or operands[1] < 0):
        kinds = [float, float]  # in Python, 2 ** -1 is 0.5
    name, dtypes = ufunc.__name__, _operand_dtypes(ufunc, *kinds)
    if name in ("absolute", "floor", "ceil", "trunc") and dtypes[0].kind == "b":
        return operands[0]  # PyTorch refuses
    formula = (REAL_FORMULAS.get(name) if dtypes[0].kind == "f" else None) or _FORMULAS.get(name)
    if name in _OPERATORS and not formula:
        pair = list(map(cast, operands, dtypes))
        for number, other in (pair, pair[::-1]):
            if not isinstance(number, Value) and number == _NEUTRAL.get(name):
                return other
        return call(_OPERATORS[name], *pair)
    device = next(example(each).device for each in operands if isinstance(each, Value))
    values = as_values(operands, dtypes, device)
    return formula(*values) if formula else call(_FUNCTIONS[name], *values)
