"""The inputs that a model declares, and the check of those that it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto
from torch import Tensor

from meshfuse.onnx.dtypes import DTYPES, dtype_name
from meshfuse.onnx.errors import InputError, ModelError
from meshfuse.onnx.host import Place
from meshfuse.onnx.limits import check_size

# A name, a type code and a shape, if one is declared, in which a free size has its name or "?".
# Plain tuples, so that the program can hold them as literals.
Declared = tuple[str, int, tuple[int | str, ...] | None]


def declared_inputs(graph: GraphProto) -> tuple[Declared, ...]:
    """An input that has an initialiser is a weight."""
    weights = {proto.name for proto in graph.initializer}
    inputs: dict[str, Declared] = {}
    for value in graph.input:
        if value.name in weights:
            continue
        kind = value.type.tensor_type
        if not kind.elem_type or not value.name or value.name in inputs:
            raise ModelError(f"input {value.name!r} has no type, or no name of its own")
        shape = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param) or "?"
            for d in kind.shape.dim
        )
        least = [size if isinstance(size, int) else 1 for size in shape]
        check_size(f"input {value.name!r}", least, DTYPES[kind.elem_type].itemsize)
        inputs[value.name] = value.name, kind.elem_type, shape if kind.HasField("shape") else None
    return tuple(inputs.values())


def _fits(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    """Free sizes of one name need not be equal: exporters reuse names carelessly."""
    return len(shape) == len(declared) and all(
        isinstance(wanted, str) or shape[axis] == wanted for axis, wanted in enumerate(declared)
    )


def _check(value: Any, declared: Declared, place: Place) -> None:
    name, code, shape = declared
    if not isinstance(value, Tensor):
        raise InputError(f"input {name!r} must be a tensor, got {type(value).__name__}")
    if value.dtype != place.dtype(code):
        wanted, got = dtype_name(place.dtype(code)), dtype_name(value.dtype)
        raise InputError(f"input {name!r} must have dtype {wanted}, got {got}")
    if shape is not None and not _fits(value.shape, shape):
        raise InputError(f"input {name!r} must have shape {list(shape)}, got {list(value.shape)}")
    if value.device != place.device:
        raise InputError(f"input {name!r} is on {value.device}, and the model on {place.device}")


def bind(
    inputs: Sequence[Declared], args: Sequence[Any], kwargs: Mapping[str, Any], place: Place
) -> list[Tensor]:
    """The arguments of a call, in the graph's order."""
    names = [declared[0] for declared in inputs]
    if len(args) > len(names):
        raise InputError(f"got {len(args)} inputs, and the model's are {names}")
    for name in kwargs:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {names}")
        if name in names[: len(args)]:
            raise InputError(f"input {name!r} is given both by position and by name")
    if missing := [name for name in names[len(args) :] if name not in kwargs]:
        raise InputError(f"the inputs {missing} are missing")
    values = [*args, *[kwargs[name] for name in names[len(args) :]]]
    for position, declared in enumerate(inputs):
        _check(values[position], declared, place)
    return values
