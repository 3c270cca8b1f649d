"""Which arguments of a compiled function are inputs of its graph, and a key for all the others."""

import dataclasses
import enum
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from meshfuse.arraycontext.array import NUMBERS, TorchArray

# Keys are made for every call, and an argument may be a whole discretisation, with cycles.
MAX_DEPTH, MAX_BYTES = 4, 1024
_NOT_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum)


class _Same:
    """Equal for one object, which it keeps alive so that no other gets its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def is_input(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # as `to_numpy` gives a time step
        return not value.ndim and value.dtype.kind in "iufc"
    is_choice = isinstance(value, bool | np.bool_ | enum.Enum)
    return isinstance(value, (TorchArray, *NUMBERS)) and not is_choice


def attributes(value: Any) -> list[tuple[str, Any]]:
    """Those that a function may read. Private ones are mostly caches, which it fills."""
    if isinstance(value, _NOT_DATA):
        return []
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return [pair for pair in getattr(value, "__dict__", {}).items() if pair[0][:1] != "_"]


def _itself(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value), value


def key_of(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Equal for settings on which a function does the same, also if one has changed since."""
    if isinstance(value, float | complex | np.inexact):
        return type(value), repr(value)  # 0.0 == -0.0, and NaN equals nothing
    if isinstance(value, TorchArray):
        return _Same(value.value)
    if isinstance(value, np.ndarray) and value.dtype != object and value.nbytes <= MAX_BYTES:
        return value.dtype, value.shape, value.tobytes()
    if not depth:
        return _itself(value)
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, tuple | list):
        own, parts = _itself(type(value)), enumerate(value)
    elif isinstance(value, dict):
        own, parts = _itself(type(value)), value.items()
    else:
        own = _itself(type(value) if _is_record(value) else value)
        parts = attributes(value)
    return own, *[(name, key_of(part, depth - 1)) for name, part in parts]


def _is_record(value: Any) -> bool:
    """Whether its fields say all."""
    kind: Any = type(value)
    return kind.__eq__ is not object.__eq__ and dataclasses.is_dataclass(kind)
