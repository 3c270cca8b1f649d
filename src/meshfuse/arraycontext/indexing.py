"""NumPy's indexing on values."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse.arraycontext.tracing import Value, call, concrete, example


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and example(entry).dtype == torch.bool


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return example(entry).ndim if _is_mask(entry) else 1


def _for_torch(table: Value, key: Sequence[Any]) -> tuple[Value, tuple[Any, ...]]:
    """PyTorch has no negative steps and no short index types. It also applies numbers before
    arrays, which would move the arrays' axes elsewhere than NumPy does."""
    shape, device = example(table).shape, example(table).device
    skipped = len(shape) - sum(map(_axes_taken, key))
    if skipped < 0:
        raise IndexError(f"{len(shape) - skipped} indices for an array of shape {tuple(shape)}")
    arrays = [entry for entry in key if isinstance(entry, Value)]
    has_arrays = any(example(entry).ndim or _is_mask(entry) for entry in arrays)
    entries, axis = [], 0
    for entry in key:
        if isinstance(entry, slice):
            picked = range(*entry.indices(shape[axis]))
            if picked.step < 0:
                table = call(torch.flip, table, (axis,))
                last = shape[axis] - 1
                entry = slice(last - picked.start, last - picked.stop, -picked.step)
            elif entry != slice(None):
                entry = slice(picked.start, picked.stop, picked.step)
        elif _is_mask(entry):
            concrete(entry, "indexing with a Boolean mask")
        elif isinstance(entry, Value):
            if example(entry).is_floating_point() or example(entry).is_complex():
                raise IndexError(f"an index array must hold integers, got {example(entry).dtype}")
            entry = call("to", entry, torch.int64)
            if has_arrays and not example(entry).ndim:
                entry = call("reshape", entry, (1,))
        elif entry is not None and entry is not Ellipsis:
            entry = operator.index(entry)
            if not -shape[axis] <= entry < shape[axis]:
                raise IndexError(f"index {entry} is outside axis {axis} of length {shape[axis]}")
            if has_arrays:
                entry = call(_single, entry, device)
        entries.append(entry)
        axis += skipped if entry is Ellipsis else _axes_taken(entry)
    return table, tuple(entries)


def _single(number: int, device: torch.device) -> Tensor:
    return torch.full((1,), number, device=device)


def _positions(shape: Sequence[int], device: torch.device, key: tuple[Any, ...]) -> Tensor:
    return torch.arange(math.prod(shape), device=device).view(shape)[key].contiguous()


def index(table: Value, key: Sequence[Any]) -> Value:
    """A gather by known indices is traced as one `take`, which `gathers.py` can compose."""
    table, key = _for_torch(table, key)
    arrays = [entry for entry in key if isinstance(entry, Value)]
    if isinstance(table, Node) and arrays and not any(isinstance(each, Node) for each in arrays):
        like = example(table)
        return call(torch.take, table, call(_positions, tuple(like.shape), like.device, key))
    if any(isinstance(each, Node) and not example(each).ndim for each in arrays):
        raise IndexError("a traced number cannot be an index; pass an array of one element")
    return call(operator.getitem, table, key)
