"""Shapes, and the host's form of each operator that exporters apply to them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshfuse.onnx import host
from meshfuse.onnx.host import Host, Place, axis_of, broadcast, common_shape, offsets_of, picked
from meshfuse.onnx.operators import layout
from meshfuse.onnx.operators.elementwise import COMPARISONS
from meshfuse.onnx.operators.reductions import reduced_axes
from meshfuse.onnx.operators.table import Number, Numbers, Operand, on_host


@on_host("Shape")
def shape_of(x: Operand, *, start: int = 0, end: int | None = None) -> Host:
    sizes = tuple(x.shape)[start:end]
    return Host(sizes, (len(sizes),), torch.int64)


@on_host("Size")
def size_of(x: Operand) -> Host:
    return Host((math.prod(x.shape),), (), torch.int64)


@on_host("Reshape")
def reshape(x: Host, shape: Numbers, *, allowzero: int = 0) -> Host:
    sizes = layout.reshaped(x.shape, shape, allowzero)
    free = len(x.items) // max(-math.prod(sizes), 1)
    sizes = [free if size == -1 else size for size in sizes]
    if math.prod(sizes) != len(x.items):
        raise RuntimeError(f"the shape {list(shape)} does not fit {len(x.items)} elements")
    return Host(x.items, tuple(sizes), x.dtype)


@on_host("Squeeze")
def squeeze(x: Host, axes: Numbers | None = None) -> Host:
    return Host(x.items, tuple(layout.squeezed(x.shape, axes)), x.dtype)


@on_host("Unsqueeze")
def unsqueeze(x: Host, axes: Numbers) -> Host:
    shape = x.shape
    for axis in layout.new_axes(len(shape), axes):
        shape = (*shape[:axis], 1, *shape[axis:])
    return Host(x.items, shape, x.dtype)


@on_host("Transpose")
def transpose(x: Host, *, perm: Sequence[int] | None = None) -> Host:
    order, offsets = list(range(len(x.shape)))[::-1] if perm is None else perm, offsets_of(x.shape)
    return picked(x, [offsets[axis] for axis in order], [x.shape[axis] for axis in order])


@on_host("Gather")
def gather(x: Host, indices: Host, *, axis: int = 0) -> Host:
    if len(x.shape) == 1:
        return Host(tuple([x.items[at] for at in indices.items]), indices.shape, x.dtype)
    axis, offsets = axis_of(axis, len(x.shape)), offsets_of(x.shape)
    offsets[axis] = [offsets[axis][at] for at in indices.items]
    return picked(x, offsets, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@on_host("Slice")
def take_slices(
    x: Host,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Host:
    offsets = offsets_of(x.shape)
    for axis, start, end, step in layout.slices(x.shape, starts, ends, axes, steps):
        offsets[axis] = offsets[axis][start:end:step]
    return picked(x, offsets, [len(along) for along in offsets])


@on_host("Split")
def cut(
    x: Host, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Host]:
    pieces, start = [], 0
    for size in layout.piece_sizes(x.shape[axis], split, num_outputs or outputs):
        pieces.append(take_slices(x, [start], [start + size], [axis]))
        start += size
    return pieces[:outputs]


@on_host("Concat")
def concatenate(*pieces: Host, axis: int) -> Host:
    shape, items = pieces[0].shape, []
    axis = axis_of(axis, len(shape))
    others = [piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces]
    if any(len(p.shape) != len(shape) or others[at] != others[0] for at, p in enumerate(pieces)):
        raise RuntimeError(f"the shapes {[list(piece.shape) for piece in pieces]} do not join")
    rows = math.prod(shape[:axis])
    for row in range(rows):
        for piece in pieces:
            length = len(piece.items) // rows
            items += list(piece.items[row * length : (row + 1) * length])
    host.check_count(len(items))
    joined = sum([piece.shape[axis] for piece in pieces])
    return Host(tuple(items), (*shape[:axis], joined, *shape[axis + 1 :]), pieces[0].dtype)


@on_host("Expand", grows=True)
def expand(x: Host, shape: Numbers) -> Host:
    return broadcast(x, common_shape([x.shape, shape]))


@on_host("Tile", grows=True)
def tile(x: Host, repeats: Numbers) -> Host:
    shape = [size * repeats[axis] for axis, size in enumerate(x.shape)]
    host.check_count(math.prod(repeats))
    return picked(x, [along * repeats[at] for at, along in enumerate(offsets_of(x.shape))], shape)


@on_host("ConstantOfShape", grows=True)
def constant_of_shape(shape: Numbers, *, value: Host | None = None) -> Host:
    item = Host((0.0,), (), torch.float32) if value is None else Host(value.items, (), value.dtype)
    return broadcast(item, tuple(shape))


@on_host("Range", grows=True)
def steps(start: Host, limit: Number, delta: Number, *, stash_type: int = 1) -> Host:
    count = int(max(-((start.items[0] - limit) // delta), 0))
    host.check_count(count)
    items = tuple([start.items[0] + step * delta for step in range(count)])
    return Host(items, (len(items),), start.dtype)


def _converted(x: Host, dtype: torch.dtype) -> Host:
    items: list[Any]
    if dtype == x.dtype:
        return x
    if dtype.is_floating_point:
        items = [host.rounded(torch.sym_float(item), dtype) for item in _as_numbers(x)]
    elif dtype == torch.bool:
        items = [item != 0 for item in x.items]
    else:
        items = [torch.sym_int(item) for item in _as_numbers(x)]
        if dtype.itemsize < 4:
            least, span = torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize
            items = [(item - least) % span + least for item in items]
    return Host(tuple(items), x.shape, dtype)


def _as_numbers(x: Host) -> Sequence[Any]:
    return [1 if item else 0 for item in x.items] if x.dtype == torch.bool else x.items


@on_host("Cast")
def cast(x: Host, *, to: int, saturate: int = 1, round_mode: str = "up", place: Place) -> Host:
    return _converted(x, place.dtype(to))


@on_host("CastLike")
def cast_like(x: Host, like: Operand, *, saturate: int = 1, round_mode: str = "up") -> Host:
    return _converted(x, like.dtype)


def _each(function: Callable[..., Any], operands: Sequence[Host], dtype: torch.dtype) -> Host:
    shape = common_shape([x.shape for x in operands])
    columns = [broadcast(x, shape).items for x in operands]
    items = [function(*row) for row in zip(*columns, strict=True)]
    if dtype.is_floating_point:
        items = [host.rounded(torch.sym_float(item), dtype) for item in items]
    return Host(tuple(items), shape, dtype)


def _pointwise(function: Callable[..., Any], is_test: bool = False) -> Callable[..., Host]:
    def apply(*operands: Host) -> Host:
        return _each(function, operands, torch.bool if is_test else operands[0].dtype)

    return apply


def _truncated(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _quotient(a: float, b: float) -> float:
    return a / b if b != 0 else a * math.inf


@on_host("Div")
def divide(a: Host, b: Host) -> Host:
    return _each(_quotient if a.dtype.is_floating_point else _truncated, (a, b), a.dtype)


@on_host("Mod")
def modulo(a: Host, b: Host, *, fmod: int = 0) -> Host:
    return _each(lambda a, b: a % b if not fmod or a * b >= 0 else a % -b, (a, b), a.dtype)


def _whole_power(a: int, b: int) -> int:
    if b < 0:  # truncated towards zero, as on tensors
        return a ** (b % 2) if abs(a) == 1 else 0
    if b >= 64 and abs(a) > 1:  # which Python would compute in full, however long it takes
        raise OverflowError(f"{a} to the power of {b} does not fit 64 bits")
    return a**b


@on_host("Pow")
def power(a: Host, b: Host) -> Host:
    if a.dtype.is_floating_point:
        return _each(operator.pow, (a, b), a.dtype)
    if not b.dtype.is_floating_point:
        return _each(_whole_power, (a, b), a.dtype)
    return _converted(_each(operator.pow, (a, b), torch.float64), a.dtype)


@on_host("Where")
def where(condition: Host, x: Host, y: Host) -> Host:
    return _each(lambda holds, a, b: a if holds else b, (condition, x, y), x.dtype)


def _fold(function: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    result = items[0]
    for item in items[1:]:
        result = function(result, item)
    return result


def _reduction(function: Callable[[Sequence[Any]], Any]) -> Callable[..., Host]:
    def apply(
        x: Host, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Host:
        chosen = reduced_axes(len(x.shape), axes, noop_with_empty_axes)
        kept = [axis for axis in range(len(x.shape)) if axis not in chosen]
        items, length = (
            transpose(x, perm=kept + chosen).items,
            math.prod([x.shape[a] for a in chosen]),
        )
        shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        rows = [items[row * length : (row + 1) * length] for row in range(math.prod(shape))]
        shape = shape if keepdims else [x.shape[axis] for axis in kept]
        return Host(tuple([function(row) for row in rows]), tuple(shape), x.dtype)

    return apply


_POINTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": abs,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "Reciprocal": lambda x: _quotient(1.0, x),
    "Max": lambda *items: _fold(torch.sym_max, items),
    "Min": lambda *items: _fold(torch.sym_min, items),
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}
for _name, _function in _POINTWISE.items():
    on_host(_name)(_pointwise(_function))
for _name, _function in COMPARISONS.items():
    on_host(_name)(_pointwise(_function, is_test=True))
on_host("ReduceSum")(_reduction(sum))
on_host("ReduceProd")(_reduction(math.prod))
on_host("ReduceMax")(_reduction(lambda items: _fold(torch.sym_max, items)))
on_host("ReduceMin")(_reduction(lambda items: _fold(torch.sym_min, items)))
