"""The NumPy functions that are not elementwise, on single arrays and numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshfuse.arraycontext import einsum as contraction
from meshfuse.arraycontext.array import TorchArray, as_number, kind_of, unwrap
from meshfuse.arraycontext.elementwise import as_values, cast, common_dtype, filled
from meshfuse.arraycontext.tracing import Value, call

Axes = int | Sequence[int] | None


def _promoted(operands: Sequence[Any], device: torch.device) -> list[Value]:
    operands = [
        TorchArray.from_numpy(each, device) if isinstance(each, np.ndarray) else each
        for each in operands
    ]
    dtype = common_dtype(list(map(kind_of, operands)))
    return as_values(list(map(unwrap, operands)), [dtype] * len(operands), device)


def where(condition: Any, then: Any, otherwise: Any, *, device: torch.device) -> TorchArray:
    [mask] = _promoted([condition], device)
    branches = _promoted([then, otherwise], device)
    result = TorchArray(call(torch.where, cast(mask, np.dtype(bool)), *branches))
    return as_number(result, [condition, then, otherwise])


def stack(*arrays: Any, axis: int, device: torch.device) -> TorchArray:
    return TorchArray(call(torch.stack, _promoted(arrays, device), axis))


def concatenate(*arrays: Any, axis: int, device: torch.device) -> TorchArray:
    return TorchArray(call(torch.cat, _promoted(arrays, device), axis))


def einsum(equation: str, arrays: Sequence[Any], device: torch.device) -> TorchArray:
    return TorchArray(contraction.einsum(equation, _promoted(arrays, device)))


def broadcast_to(array: TorchArray, shape: int | Sequence[int]) -> TorchArray:
    shape = np.broadcast_to(np.broadcast_to(False, array.shape), shape).shape
    return TorchArray(call("expand", array.value, shape))


def full_like(array: TorchArray, number: Any) -> TorchArray:
    if isinstance(number, TorchArray):
        return broadcast_to(number.astype(array.dtype), array.shape)
    return TorchArray(call(torch.full_like, array.value, cast(number, array.dtype)))


def _reduce(function: Callable[..., Any], array: TorchArray, axis: Axes) -> TorchArray:
    axes = range(array.ndim) if axis is None else np.atleast_1d(axis).tolist()
    if any(not -array.ndim <= each < array.ndim for each in axes):
        raise ValueError(f"an array of shape {array.shape} has no axis {axis}")
    if function in (torch.amin, torch.amax) and not math.prod(array.shape[at] for at in axes):
        raise ValueError(f"an empty array of shape {array.shape} has no least or greatest entry")
    return TorchArray(call(function, array.value, tuple(axes)) if axes else array.value)


def total(array: TorchArray, axis: Axes = None, dtype: Any = None) -> TorchArray:
    dtype = np.zeros(0, array.dtype).sum(dtype=dtype).dtype
    return _reduce(torch.sum, array.astype(dtype), axis).astype(dtype)


def least(array: TorchArray, axis: Axes = None) -> TorchArray:
    return _reduce(torch.amin, array, axis)


def greatest(array: TorchArray, axis: Axes = None) -> TorchArray:
    return _reduce(torch.amax, array, axis)


def any_true(array: TorchArray) -> TorchArray:
    return _reduce(torch.any, array.astype(bool), None)


def all_true(array: TorchArray) -> TorchArray:
    return _reduce(torch.all, array.astype(bool), None)


def vdot(a: TorchArray, b: TorchArray) -> TorchArray:
    product = a.ravel().conj() * b.ravel()
    return total(product, dtype=product.dtype)


def _inexact(function: Callable[..., Any]) -> Callable[[TorchArray], TorchArray]:
    def apply(array: TorchArray) -> TorchArray:
        array = array if array.dtype.kind in "fc" else array.astype(np.float64)
        return as_number(TorchArray(call(function, array.value)), [array])

    return apply


def _clip(array: Any, low: Any, high: Any) -> Any:
    array = array if low is None else np.maximum(array, low)
    return array if high is None else np.minimum(array, high)


def _around(array: Any, decimals: int = 0) -> Any:
    return (np.rint(array * 10.0**decimals) / 10.0**decimals).astype(array.dtype)


# Elementwise, but no ufuncs in NumPy.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "real": lambda array: array.real,
    "imag": lambda array: array.imag,
    "angle": _inexact(torch.angle),
    "i0": _inexact(torch.i0),
    "sinc": _inexact(torch.sinc),
    "nan_to_num": lambda array: as_number(TorchArray(call(torch.nan_to_num, array.value)), [array]),
    "fix": np.trunc,
    "clip": _clip,
    "around": _around,
}


def csr_product(
    entries: TorchArray, columns: TorchArray, row_starts: TorchArray, array: TorchArray
) -> TorchArray:
    """A matrix in compressed rows, times `array` along its first axis."""
    terms = entries.reshape(-1, *[1] * (array.ndim - 1)) * array[columns]
    ends = row_starts[1:].astype(np.int64)
    positions = TorchArray.from_numpy(np.arange(entries.size), array.device)
    rows = call(torch.searchsorted, ends.value, (positions + 1).value)
    zeros = filled((ends.size, *array.shape[1:]), 0, terms.dtype, array.device)
    return TorchArray(call("index_add", zeros, 0, rows, terms.value))
