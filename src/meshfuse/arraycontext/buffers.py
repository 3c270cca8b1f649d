"""A traced array on its way to another rank: as grudge holds it, and as the network takes it."""

from typing import Any, NoReturn

import numpy as np
import torch

from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.tracing import TracingError, Value, call

_NOT_SENT = ("bool", "int16", "uint16", "uint32", "uint64")


class HostArray:
    """What `to_numpy` gives for a traced array: it can be sent, and copied back."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: Value | None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value

    def on_device(self) -> TorchArray:
        if self.value is None:
            raise TracingError("this buffer came from empty_like, and nothing was received into it")
        return TorchArray(self.value)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> "HostArray":
        if function is not np.empty_like or len(args) > 1 or kwargs:
            self._refuse()
        return HostArray(self.shape, self.dtype, None)

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise TracingError(
            "inside a compiled function, the result of to_numpy can only go to Isend, allreduce or "
            "from_numpy; use actx.np, or move this out of the function"
        )

    __array__ = __bool__ = __float__ = __int__ = __getitem__ = __reduce__ = item = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __neg__ = __abs__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = any = all = _refuse


def pack(array: TorchArray) -> TorchArray:
    """In a dtype that Gloo and NCCL take. The parts of complex numbers get a last axis."""
    if array.dtype.kind == "c":
        return TorchArray(call(torch.stack, [array.real.value, array.imag.value], -1))
    return array.astype(np.int64) if array.dtype.name in _NOT_SENT else array


def unpack(value: Value, dtype: np.dtype[Any]) -> TorchArray:
    array = TorchArray(value)
    if dtype.kind == "c":
        return TorchArray(call(torch.complex, array[..., 0].value, array[..., 1].value))
    return array.astype(dtype)
