"""The arguments and results of a compiled function, as leaves and the structure around them."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from arraycontext import NotAnArrayContainerError, deserialize_container, serialize_container

from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.settings import attributes, is_input, key_of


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
    return key_of(value)


def flatten(value: Any, leaves: list[Any]) -> Hashable:
    """Add the arrays and numbers in `value` to `leaves`. The result stands for all the rest."""
    if is_input(value):
        leaves.append(value)
        return None
    if (children := _children(value)) is None:
        return _fixed(value)
    structure = [(key, flatten(child, leaves)) for key, child in children]
    keys = {key for key, _ in children}
    for name, other in attributes(value):  # such as the boundary of a trace pair
        if name not in keys and not any(isinstance(each, TorchArray) for each in leaves_of(other)):
            structure.append((name, key_of(other)))
    return type(value), *structure


def leaves_of(value: Any) -> list[Any]:
    """The leaves that `rebuild` replaces. Anything else in `value` may be unhashable."""
    if is_input(value):
        return [value]
    return [leaf for _, child in _children(value) or () for leaf in leaves_of(child)]


def rebuild(template: Any, leaves: Iterator[Any]) -> Any:
    """`template` with other leaves."""
    if is_input(template):
        return next(leaves)
    if (children := _children(template)) is None:
        return template
    pairs = [(key, rebuild(child, leaves)) for key, child in children]
    if isinstance(template, tuple | list):
        return getattr(template, "_make", type(template))([child for _, child in pairs])
    return dict(pairs) if type(template) is dict else deserialize_container(template, pairs)
