"""The array that grudge sees: a tensor or a traced node, with NumPy's attributes and operators."""

import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from meshfuse.arraycontext import elementwise
from meshfuse.arraycontext.indexing import index
from meshfuse.arraycontext.tracing import Value, call, concrete, example

PYTHON_NUMBERS = (int, float, complex)
NUMBERS = (*PYTHON_NUMBERS, np.number, np.bool_)


def _binary(ufunc: np.ufunc) -> Callable[["TorchArray", Any], Any]:
    return lambda self, other: apply(ufunc, self, other)


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[["TorchArray", Any], Any], ...]:
    """The operator, and its reflected and augmented forms."""

    def augmented(self: "TorchArray", other: Any) -> Any:
        # `DOFArray` discards the result, so this object has to change. Its old tensor does not.
        result = apply(ufunc, self, other)
        if not self.ndim or not isinstance(result, TorchArray):  # NumPy would have a number here
            return result
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ValueError(f"cannot store {result!r} in {self!r}")
        self.value, self.magnitude_of = elementwise.cast(result.value, self.dtype), None
        return self

    return _binary(ufunc), lambda self, other: apply(ufunc, other, self), augmented


class TorchArray:
    """Its `value` is replaced and never written to, so arrays may share one."""

    __slots__ = ("__weakref__", "kind", "magnitude_of", "value")

    def __init__(self, value: Value, kind: elementwise.Kind | None = None) -> None:
        self.value = value
        self.kind = self.dtype if kind is None else kind
        self.magnitude_of: Value | None = None  # x, if this is abs(x)

    @staticmethod
    def from_numpy(array: Any, device: torch.device) -> "TorchArray":
        array = np.array(array, order="C")
        elementwise.torch_dtype(array.dtype)
        return TorchArray(torch.from_numpy(array).to(device))

    def to_numpy(self) -> np.ndarray[Any, Any]:
        data = concrete(self.value, "to_numpy")
        return data.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(example(self.value).shape)

    @property
    def ndim(self) -> int:
        return example(self.value).ndim

    @property
    def size(self) -> int:
        return example(self.value).numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return elementwise.NUMPY_DTYPES[example(self.value).dtype]

    @property
    def device(self) -> torch.device:
        return example(self.value).device

    @property
    def real(self) -> "TorchArray":
        part = call(torch.real, self.value) if self.dtype.kind == "c" else self.value
        return as_number(TorchArray(part), [self], is_operator=True)

    @property
    def imag(self) -> "TorchArray":
        part = call(torch.imag if self.dtype.kind == "c" else torch.zeros_like, self.value)
        return as_number(TorchArray(part), [self], is_operator=True)

    @property
    def T(self) -> "TorchArray":
        return self.transpose()

    def transpose(self, *axes: Any) -> "TorchArray":
        order = _integers(axes) or tuple(reversed(range(self.ndim)))
        return TorchArray(call("permute", self.value, order))

    def reshape(self, *shape: Any, order: str = "C") -> "TorchArray":
        sizes = _integers(shape)
        if order == "F":
            return self.T.reshape(sizes[::-1]).T
        if order != "C":
            raise ValueError(f"order must be 'C' or 'F', got {order!r}")
        sizes = np.broadcast_to(False, self.size).reshape(sizes).shape  # checks, and resolves -1
        return TorchArray(self.value if sizes == self.shape else call("reshape", self.value, sizes))

    def ravel(self, order: str = "C") -> "TorchArray":
        """The layout in memory is not observable, so "A" and "K" mean "C"."""
        return self.reshape(self.size, order="C" if order in ("A", "K") else order)

    def astype(self, dtype: Any) -> "TorchArray":
        return type(self)(elementwise.cast(self.value, np.dtype(dtype)))

    def copy(self) -> "TorchArray":
        return type(self)(self.value, self.kind)

    def conj(self) -> "TorchArray":
        return apply(np.conjugate, self) if self.dtype.kind == "c" else self.copy()

    conjugate = conj

    def fill(self, number: Any) -> None:
        if isinstance(number, TorchArray):
            self.value = call("expand", number.reshape(()).astype(self.dtype).value, self.shape)
        else:
            self.value = elementwise.filled(self.shape, number, self.dtype, self.device)
        self.magnitude_of = None

    def item(self) -> Any:
        return concrete(self.value, "conversion to a Python number").item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} has no truth value; use any or all")
        return bool(concrete(self.value, "a branch"))

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"{self!r} is not an integer")
        return int(concrete(self.value, "a count or an index"))

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["TorchArray"]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: Any) -> "TorchArray":
        def converted(entry: Any) -> Any:
            if isinstance(entry, bool | np.bool_ | list | np.ndarray):
                is_empty_list = isinstance(entry, list) and not entry
                entry = TorchArray.from_numpy(np.arange(0) if is_empty_list else entry, self.device)
            return unwrap(entry)

        entries = key if isinstance(key, tuple) else (key,)
        return TorchArray(index(self.value, list(map(converted, entries))))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("parts of an array cannot be assigned to; use actx.np.where")

    def __repr__(self) -> str:
        if isinstance(self.value, torch.Tensor) and self.size <= 16:
            return f"TorchArray({self.value.tolist()}, {self.dtype})"
        return f"TorchArray(shape {self.shape}, {self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in elementwise.UFUNCS:
            return NotImplemented
        return apply(ufunc, *operands, is_operator=False)

    def __neg__(self) -> "TorchArray":
        return apply(np.negative, self)

    def __pos__(self) -> "TorchArray":
        return self.copy()

    def __abs__(self) -> "TorchArray":
        return apply(np.absolute, self)

    def __invert__(self) -> "TorchArray":
        return apply(np.invert, self)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)


@numbers.Number.register
class TracedNumber(TorchArray):
    """Stands for a number passed to a compiled function. Containers broadcast it as they would the
    number, and it keeps the number's `kind`."""

    __slots__ = ()


def _integers(given: Sequence[Any]) -> tuple[int, ...]:
    """From `f(2, 3)` or `f((2, 3))`."""
    if len(given) == 1 and not isinstance(given[0], int | np.integer):
        given = () if given[0] is None else given[0]
    return tuple(map(operator.index, given))


def unwrap(operand: Any) -> Any:
    return operand.value if isinstance(operand, TorchArray) else operand


def kind_of(operand: Any) -> elementwise.Kind:
    if isinstance(operand, TorchArray):
        return operand.kind
    return type(operand) if type(operand) in PYTHON_NUMBERS else np.result_type(operand)


def _each_entry(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    """Over NumPy arrays, to whose entries each of our arrays is one object."""
    boxed = []
    for operand in operands:
        if not isinstance(operand, np.ndarray):
            box = np.empty((), object)
            box[()], operand = operand, box
        boxed.append(operand)
    return ufunc(*boxed, dtype=object)


def _one_at_zero(sign: TorchArray, x: TorchArray) -> TorchArray:
    """For `x / abs(x)`, which MIRGE-Com takes of a component of a wall's normal. Along an axis that
    is rounding error, and PyTorch's order of summation may leave exactly zero. Either sign serves.
    """
    one = elementwise.filled((), 1, sign.dtype, sign.device)
    return TorchArray(call(torch.where, call(operator.eq, x.value, 0), one, sign.value))


def apply(ufunc: np.ufunc, *operands: Any, is_operator: bool = True) -> Any:
    """For at least one of our arrays. NotImplemented leaves a container to do the work."""
    arrays = [each for each in operands if isinstance(each, TorchArray)]
    hosted = [each for each in operands if isinstance(each, np.ndarray)]
    are_numbers = all(isinstance(each, TracedNumber) for each in arrays)
    if any(each.dtype == object or (are_numbers and each.ndim) for each in hosted):
        return _each_entry(ufunc, operands)  # so `t * velocity` is a vector of numbers, as in eager
    if not all(isinstance(each, (TorchArray, np.ndarray, *NUMBERS)) for each in operands):
        return NotImplemented
    values = [
        unwrap(
            TorchArray.from_numpy(each, arrays[0].device) if isinstance(each, np.ndarray) else each
        )
        for each in operands
    ]
    result = TorchArray(elementwise.apply(ufunc, values, list(map(kind_of, operands))))
    if ufunc is np.absolute:
        result.magnitude_of = arrays[0].value
    elif ufunc is np.divide and len(arrays) == 2 and arrays[1].magnitude_of is arrays[0].value:
        result = _one_at_zero(result, arrays[0])
    return as_number(result, operands, is_operator=is_operator)


def as_number(
    result: TorchArray, operands: Sequence[Any], *, is_operator: bool = False
) -> TorchArray:
    """What comes from numbers alone is a number, so that it broadcasts as one. Python's operators
    keep Python's numbers, and NumPy's functions return NumPy's."""
    arrays = [each for each in operands if isinstance(each, TorchArray)]
    if result.ndim or not all(isinstance(each, TracedNumber) for each in arrays):
        return result
    is_weak = is_operator and all(isinstance(kind_of(each), type) for each in operands)
    return TracedNumber(result.value, type(result.dtype.type().item()) if is_weak else result.dtype)
