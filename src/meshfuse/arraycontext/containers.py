"""The arguments and results of a compiled function, as leaves and the structure around them."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from arraycontext import NotAnArrayContainerError, deserialize_container, serialize_container

from meshfuse.arraycontext.array import NUMBERS, TorchArray


def _is_leaf(value: Any) -> bool:
    return isinstance(value, (TorchArray, *NUMBERS)) and not isinstance(value, bool)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if type(value) is dict:
        return list(value.items())
    try:
        return list(serialize_container(value))
    except NotAnArrayContainerError:
        return None


def _fixed(value: Any) -> Hashable:
    if not isinstance(value, Hashable):
        remedy = "actx.from_numpy" if isinstance(value, np.ndarray) else "a closure"
        raise TypeError(
            f"a compiled function takes arrays, containers, numbers and hashable settings, got "
            f"{type(value).__name__}: pass it through {remedy}"
        )
    return type(value), value


def flatten(value: Any, leaves: list[Any]) -> Hashable:
    """Add the arrays and numbers in `value` to `leaves`. The result stands for all the rest."""
    if _is_leaf(value):
        leaves.append(value)
        return None
    if (children := _children(value)) is None:
        return _fixed(value)
    structure = [(key, flatten(child, leaves)) for key, child in children]
    if dataclasses.is_dataclass(value):  # which may have fields that are no arrays
        names = {field.name for field in dataclasses.fields(value)} - dict(children).keys()
        others = [(name, getattr(value, name)) for name in sorted(names)]
        structure += [pair for pair in others if isinstance(pair[1], (str, *NUMBERS))]
    return type(value), *structure


def leaves_of(value: Any) -> list[Any]:
    """The leaves that `rebuild` replaces. Anything else in `value` may be unhashable."""
    if _is_leaf(value):
        return [value]
    return [leaf for _, child in _children(value) or () for leaf in leaves_of(child)]


def rebuild(template: Any, leaves: Iterator[Any]) -> Any:
    """`template` with other leaves."""
    if _is_leaf(template):
        return next(leaves)
    if (children := _children(template)) is None:
        return template
    pairs = [(key, rebuild(child, leaves)) for key, child in children]
    if isinstance(template, tuple | list):
        return getattr(template, "_make", type(template))([child for _, child in pairs])
    return dict(pairs) if type(template) is dict else deserialize_container(template, pairs)
