"""Pytrees: nested tuples, lists and dictionaries."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree


def tree_leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dictionaries, and their structure."""
    return _pytree.tree_flatten(value)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def spread(prefix: Any, structure: Any) -> list[Any] | None:
    """A value for each leaf of `structure`, from a shallower tree; None if that does not fit."""
    return _pytree._broadcast_to_and_flatten(prefix, structure)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, value)
