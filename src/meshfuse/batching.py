"""`meshfuse.batched`: the `batch` rule, asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.concat_split import cut, join


def _axis(value: Any, dim: Any, what: str) -> int:
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} has the dim {dim!r} but is no tensor; give it None")
    if not isinstance(dim, int) or not -value.ndim <= dim < value.ndim:
        raise ValueError(f"{what} has {value.ndim} axes, so its dim cannot be {dim!r}")
    return dim % value.ndim


def _joined(values: Sequence[Any], dim: Any, what: str) -> tuple[Any, list[int] | None]:
    """The argument for the one call, and the lengths of its pieces."""
    first = values[0]
    if dim is None:
        for value in values[1:]:
            is_tensor = isinstance(value, Tensor) or isinstance(first, Tensor)
            if value is not first and (
                is_tensor or type(value) is not type(first) or value != first
            ):
                raise ValueError(f"{what} has the dim None, so it must be the same in every call")
        return first, None
    axis = _axis(first, dim, what)
    for call, value in enumerate(values):
        _axis(value, dim, what)
        others = [
            (*t.shape[:axis], *t.shape[axis + 1 :], t.dtype, t.device) for t in (value, first)
        ]
        if others[0] != others[1]:
            raise ValueError(
                f"{what} may differ only along axis {axis}, but is {tuple(first.shape)} of "
                f"{first.dtype} in call 0 and {tuple(value.shape)} of {value.dtype} in call {call}"
            )
    concatenate = torch.cat if internals.is_transforming() else join
    return concatenate(list(values), axis), [value.shape[axis] for value in values]


def _cut(whole: Tensor, lengths: list[int], axis: int) -> Any:
    if internals.is_transforming():
        return [piece.clone() for piece in whole.split(lengths, axis)]
    return cut(whole, lengths, axis)


def _spread(dims: Any, structure: Any, name: str, what: str) -> list[Any]:
    for spelled in (dims, tuple(dims)) if isinstance(dims, list) else (dims,):
        if (spread := internals.spread(spelled, structure)) is not None:
            return spread
    raise ValueError(f"{name} {dims!r} does not match the {what}")


def batched(
    fn: Callable[..., Any], in_dims: Any = 0, out_dims: Any = 0
) -> Callable[[Sequence[Sequence[Any]]], list[Any]]:
    """`batched(fn)(calls)` is `[fn(*arguments) for arguments in calls]`, from one call of `fn`.

    The arguments are joined along `in_dims` and the results cut along `out_dims`, both as in
    `torch.vmap`. `fn` must keep the rows along those axes apart; that is not checked.
    """

    def run(calls: Sequence[Sequence[Any]]) -> list[Any]:
        if not calls:
            return []
        if not all(isinstance(arguments, tuple | list) for arguments in calls):
            raise TypeError(
                "a batched function takes a list with a tuple of arguments for each call"
            )
        flattened = [internals.flatten(tuple(arguments)) for arguments in calls]
        structure = flattened[0][1]
        if any(own != structure for _, own in flattened):
            raise ValueError("every call must have the same number and nesting of arguments")
        dims = _spread(in_dims, structure, "in_dims", "arguments")
        joined = [
            _joined([leaves[at] for leaves, _ in flattened], dim, f"argument {at}")
            for at, dim in enumerate(dims)
        ]
        all_lengths = [lengths for _, lengths in joined if lengths is not None]
        if not all_lengths:
            raise ValueError("in_dims must give an axis for at least one argument")
        lengths = all_lengths[0]
        if other := [own for own in all_lengths if own != lengths]:
            raise ValueError(f"the arguments have different numbers of rows: {lengths}, {other[0]}")

        whole = fn(*internals.unflatten([value for value, _ in joined], structure))
        results, structure = internals.flatten(whole)
        dims = _spread(out_dims, structure, "out_dims", "results")
        columns = []
        for at, (result, dim) in enumerate(zip(results, dims, strict=True)):
            axis = None if dim is None else _axis(result, dim, f"result {at}")
            if axis is not None and result.shape[axis] != sum(lengths):
                raise ValueError(
                    f"result {at} has {result.shape[axis]} rows along axis {axis}, "
                    f"and the arguments {sum(lengths)}"
                )
            columns.append([result] * len(calls) if axis is None else _cut(result, lengths, axis))
        rows = ([column[call] for column in columns] for call in range(len(calls)))
        return [internals.unflatten(row, structure) for row in rows]

    return run
