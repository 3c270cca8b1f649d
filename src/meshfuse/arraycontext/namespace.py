"""`actx.np`: NumPy's functions, mapped over array containers."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from arraycontext import (
    NotAnArrayContainerError,
    rec_map_array_container,
    rec_map_reduce_array_container,
    rec_multimap_array_container,
    rec_multimap_reduce_array_container,
    serialize_container,
)
from arraycontext.fake_numpy import BaseFakeNumpyNamespace

from meshfuse.arraycontext import functions
from meshfuse.arraycontext.array import NUMBERS, TorchArray
from meshfuse.arraycontext.elementwise import UFUNCS, filled


def _on_leaves(ours: Callable[..., Any], numpys: Callable[..., Any]) -> Callable[..., Any]:
    """Numbers alone stay on the host, and so stay numbers."""

    def on_leaves(*leaves: Any, **options: Any) -> Any:
        is_ours = any(isinstance(leaf, TorchArray) for leaf in leaves)
        return (ours if is_ours else numpys)(*leaves, **options)

    return on_leaves


def _mapped(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    return rec_multimap_array_container(partial(function, **options), *operands)


class Namespace(BaseFakeNumpyNamespace):  # type: ignore[misc]
    _array_context: Any

    def __getattr__(self, name: str) -> Callable[..., Any]:
        theirs = None if name.startswith("_") else getattr(np, name, None)
        if name in functions.ELEMENTWISE and theirs:
            return partial(_mapped, _on_leaves(functions.ELEMENTWISE[name], theirs))
        if isinstance(theirs, np.ufunc) and theirs in UFUNCS:
            return partial(_mapped, theirs)
        raise AttributeError(f"TorchArrayContext has no actx.np.{name}")

    def _array(self, leaf: Any) -> TorchArray:
        if isinstance(leaf, TorchArray):
            return leaf
        return TorchArray.from_numpy(leaf, self._array_context.device)

    def _reduced(self, combine: Callable[..., Any], function: Any, container: Any) -> Any:
        return rec_map_reduce_array_container(
            partial(reduce, combine), lambda leaf: function(self._array(leaf)), container
        )

    def zeros(self, shape: Any, dtype: Any) -> TorchArray:
        sizes = np.broadcast_to(False, shape).shape
        return TorchArray(filled(sizes, 0, dtype, self._array_context.device))

    def _full_like_array(self, ary: Any, fill_value: Any) -> TorchArray:
        return functions.full_like(self._array(ary), fill_value)

    def arange(self, *arguments: Any, **options: Any) -> TorchArray:
        return self._array(np.arange(*arguments, **options))

    def linspace(self, *arguments: Any, **options: Any) -> Any:
        result = np.linspace(*arguments, **options)
        if isinstance(result, tuple):
            return self._array(result[0]), result[1]
        return self._array(result)

    def where(self, criterion: Any, then: Any, else_: Any) -> Any:
        ours = partial(functions.where, device=self._array_context.device)
        choose = _on_leaves(ours, lambda *numbers: np.where(*numbers)[()])
        return _mapped(choose, criterion, then, else_)

    def stack(self, arrays: Any, axis: int = 0) -> Any:
        return _mapped(functions.stack, *arrays, axis=axis, device=self._array_context.device)

    def concatenate(self, arrays: Any, axis: int = 0) -> Any:
        return _mapped(functions.concatenate, *arrays, axis=axis, device=self._array_context.device)

    def broadcast_to(self, array: Any, shape: Any) -> Any:
        return rec_map_array_container(
            lambda a: functions.broadcast_to(self._array(a), shape), array
        )

    def ravel(self, a: Any, order: str = "C") -> Any:
        return rec_map_array_container(lambda leaf: self._array(leaf).ravel(order), a)

    def conj(self, x: Any, /) -> Any:
        return _mapped(lambda leaf: leaf.conjugate(), x)

    def sum(self, a: Any, axis: functions.Axes = None, dtype: Any = None) -> Any:
        if isinstance(a, NUMBERS):
            return np.sum(a, dtype=dtype)
        total = partial(functions.total, axis=axis, dtype=dtype)
        return rec_map_reduce_array_container(sum, lambda leaf: total(self._array(leaf)), a)

    def min(self, a: Any, axis: functions.Axes = None) -> Any:
        least = partial(functions.least, axis=axis)
        return a if isinstance(a, NUMBERS) else self._reduced(np.minimum, least, a)

    def max(self, a: Any, axis: functions.Axes = None) -> Any:
        greatest = partial(functions.greatest, axis=axis)
        return a if isinstance(a, NUMBERS) else self._reduced(np.maximum, greatest, a)

    amin, amax = min, max

    def any(self, a: Any, /) -> Any:
        return self._reduced(np.logical_or, functions.any_true, a)

    def all(self, a: Any, /) -> Any:
        return self._reduced(np.logical_and, functions.all_true, a)

    def vdot(self, a: Any, b: Any) -> Any:
        return rec_multimap_reduce_array_container(
            sum, lambda x, y: functions.vdot(self._array(x), self._array(y)), a, b
        )

    def array_equal(self, a: Any, b: Any) -> TorchArray:
        if type(a) is not type(b):
            return self._array(False)
        try:
            left, right = dict(serialize_container(a)), dict(serialize_container(b))
        except NotAnArrayContainerError:
            a, b = self._array(a), self._array(b)
            return functions.all_true(a == b) if a.shape == b.shape else self._array(False)
        if left.keys() != right.keys():
            return self._array(False)
        parts = (self.array_equal(left[key], right[key]) for key in left)
        return reduce(np.logical_and, parts, self._array(True))  # type: ignore[arg-type]
