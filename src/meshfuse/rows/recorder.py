"""Writing a row program down by running PyTorch code on tensors that hold a single row.

The recorder sees each ATen operator that the code and its backward run, and decomposes it until
only the program's few operations are left. So any spelling of an activation or a norm works, and
its derivative is autograd's own, kinks included. The tensors' numbers are never used.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.rows.formulas import FORMULAS
from meshfuse.rows.program import (
    LIBRARY,
    PREDICATES,
    Program,
    Shape,
    Source,
    UnsupportedError,
    squeezed,
)

_BASIC = """
    abs add ceil cos div eq erf exp floor ge gt le log lt maximum minimum mul ne neg rsqrt sigmoid
    sin sqrt sub where
""".split()
_POINTWISE = {name: name for name in (*_BASIC, *LIBRARY)} | {
    "round": "rint",
    "special_ndtr": "ndtr",
}
_POINTWISE |= {
    f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "not")
}
_COPIES = frozenset("_to_copy alias clone convert_element_type detach lift_fresh view_of".split())
_RESHAPES = frozenset("_unsafe_view view reshape squeeze unsqueeze permute transpose t".split())
_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}
_FACTORIES = frozenset(
    f"{before}{name}{after}"
    for name in ("zeros", "ones", "full", "empty")
    for before, after in (("", ""), ("new_", ""), ("", "_like"))
) | {"scalar_tensor", "fill", "zero"}


class Row(NamedTuple):
    """What a tensor stands for."""

    value: int
    # The tensor's shape, with a one where the value is only repeated. The value's own axes may be
    # finer: heads that a program has flattened stay apart, since no kernel needs them joined.
    layout: Shape


class Recorder(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.program = Program()
        self._rows: dict[int, tuple[Tensor, Row]] = {}  # holds the tensors, so no id is reused

    def bind(self, tensor: Tensor, row: Row) -> Tensor:
        self._rows[id(tensor)] = tensor, row
        return tensor

    def row(self, operand: Any) -> Row:
        if not isinstance(operand, Tensor):
            return Row(self.program.constant(operand), ())
        if id(operand) in self._rows:
            return self._rows[id(operand)][1]
        if operand.ndim:
            raise UnsupportedError("it reads a tensor that is not among its arguments")
        return self.row(operand.item())

    def load(
        self, slot: int, source: Source, shape: Sequence[int], is_mask: bool = False
    ) -> Tensor:
        value = self.program.add("load", squeezed(shape), detail=(slot, source))
        loaded = self.bind(torch.zeros(shape, dtype=torch.float32), Row(value, tuple(shape)))
        return loaded != 0 if is_mask else loaded

    def whole(self, tensor: Tensor) -> int:
        """The value of `tensor`, with the axes along which it is repeated written out."""
        row, shape = self.row(tensor), squeezed(tensor.shape)
        if squeezed(row.layout) == shape:
            return row.value
        return self.program.add("broadcast", shape, self._aligned(row, tuple(tensor.shape)))

    def derived(self, op: str, tensor: Tensor, detail: Any) -> Tensor:
        """A new tensor for `op` of `tensor`, which keeps its shape. Autograd does not see it."""
        value, layout = self.row(tensor)
        value = self.program.add(op, self.program[value].shape, value, detail=detail)
        return self.bind(tensor.detach().clone(), Row(value, layout))

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:  # as in `mask.to(x.device, x.dtype)`
            kwargs["device"] = torch.device("cpu")
        name = function.overloadpacket.__name__
        if name.endswith("_") and not name.endswith("__"):
            with self:
                result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            return self.bind(args[0], self.row(result))
        if (record := self._recording_of(name, kwargs)) is not None:
            result = function(*args, **kwargs)
            return self.bind(result, record(name, result, *args, **kwargs))
        if decompose := FORMULAS.get(name) or internals.decomposition(function):
            with self:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        raise UnsupportedError(f"there is no kernel code for {name}")

    def _recording_of(self, name: str, kwargs: dict[str, Any]) -> Any:
        if name in _POINTWISE:
            return (
                None if kwargs.get("rounding_mode") or kwargs.get("decimals") else self._pointwise
            )
        if name in ("expand", "broadcast_in_dim"):
            return self._expand
        kinds: list[tuple[Container[str], Any]] = [
            (_COPIES, self._copy),
            (_RESHAPES, self._reshape),
            (_REDUCTIONS, self._reduce),
            (_FACTORIES, self._constant),
            (["copy"], self._assigned),
        ]
        return next((record for names, record in kinds if name in names), None)

    def _aligned(self, row: Row, layout: Shape) -> int:
        """The value of `row`, ready to broadcast against one of `layout`."""
        own = (1,) * (len(layout) - len(row.layout)) + row.layout
        value = self.program.reshape(row.value, squeezed(own))
        return self.program.align(
            value, tuple(a for a, b in zip(own, layout, strict=True) if b != 1)
        )

    def _as(self, row: Row, is_boolean: bool) -> Row:
        """Truth values stay so. All numbers, whole ones too, are computed in floating point."""
        if self.program.is_boolean(row.value) == is_boolean:
            return row
        zero, one = self.row(0.0), self.row(1.0)
        return self._map("ne", row, zero) if is_boolean else self._map("where", row, one, zero)

    def _map(self, op: str, *rows: Row) -> Row:
        program = self.program
        layout = tuple(torch.broadcast_shapes(*(row.layout for row in rows)))
        if op in ("mul", "div") and program.is_constant(rows[1].value, 1):
            return Row(rows[0].value, (1,) * (len(layout) - len(rows[0].layout)) + rows[0].layout)
        sizes = [math.prod(row.layout) for row in rows]
        if set(sizes) <= {1, math.prod(layout)}:  # element by element, so any shape will do
            shape = max((program[row.value].shape for row in rows), key=len)
            operands = [
                program.align(row.value, (1,) * len(shape))
                if size == 1
                else program.reshape(row.value, shape)
                for row, size in zip(rows, sizes, strict=True)
            ]
        else:
            shape, operands = squeezed(layout), [self._aligned(row, layout) for row in rows]
        return Row(program.add(op, shape, *operands), layout)

    def _pointwise(self, name: str, result: Tensor, *args: Any, **kwargs: Any) -> Row:
        op, rows = _POINTWISE[name], [*map(self.row, args)]
        if name.startswith("bitwise") and result.dtype != torch.bool:
            raise UnsupportedError("it works on the bits of whole numbers")
        if op in ("add", "sub") and (alpha := kwargs.get("alpha", (*args, 1)[2])) != 1:
            rows[1] = self._map("mul", self._as(rows[1], False), self.row(alpha))
        rows = rows[:3] if op == "where" else rows[:2]
        is_logical = op in ("and", "or", "not")
        rows = [self._as(r, is_logical or (op == "where" and not at)) for at, r in enumerate(rows)]
        row = self._power(*rows) if op == "pow" else self._map(op, *rows)
        return row if op in PREDICATES else self._as(row, result.dtype == torch.bool)

    def _power(self, base: Row, exponent: Row) -> Row:
        """The usual exponents, as eager computes them."""
        known = self.program[exponent.value]
        number: Any = known.detail if known.op == "constant" else None
        if number in (0.5, -0.5):
            return self._map("sqrt" if number > 0 else "rsqrt", base)
        if number not in range(-4, 5):
            return self._map("pow", base, exponent)
        product = Row(self.program.constant(1), (1,) * len(base.layout))
        for _ in range(abs(int(number))):
            product = self._map("mul", base, product)
        return self._map("div", self.row(1), product) if number < 0 else product

    def _assigned(self, name: str, result: Tensor, _: Tensor, source: Tensor, *__: Any) -> Row:
        return self._as(self._expand(name, result, source), result.dtype == torch.bool)

    def _copy(self, _: str, result: Tensor, source: Tensor, *__: Any, **___: Any) -> Row:
        is_whole = not result.is_floating_point() and result.dtype != torch.bool
        if is_whole and source.is_floating_point():
            raise UnsupportedError("it converts to whole numbers")
        return self._as(self.row(source), result.dtype == torch.bool)

    def _constant(self, name: str, result: Tensor, *_: Any, **__: Any) -> Row:
        if name == "fill" and isinstance(_[1], Tensor):
            return self._expand(name, result, _[1])
        number = 0.0 if "empty" in name else result.flatten()[0].item()
        return Row(self.program.constant(number), (1,) * result.ndim)

    def _expand(self, name: str, result: Tensor, source: Tensor, *rest: Any, **_: Any) -> Row:
        value, layout = self.row(source)
        places = rest[1] if name == "broadcast_in_dim" else range(result.ndim - len(layout), 99)
        sizes = dict(zip(places, layout, strict=False))
        return Row(value, tuple(sizes.get(axis, 1) for axis in range(result.ndim)))

    def _reshape(self, name: str, result: Tensor, source: Tensor, *rest: Any) -> Row:
        row = self.row(source)
        if name in ("permute", "transpose", "t"):
            marked = torch.arange(source.numel()).view(source.shape)
            if not torch.equal(getattr(torch, name)(marked, *rest).flatten(), marked.flatten()):
                raise UnsupportedError("it permutes the features")
        if math.prod(row.layout) == 1:
            return Row(row.value, (1,) * result.ndim)
        if squeezed(source.shape) != squeezed(result.shape):
            return Row(self.whole(source), tuple(result.shape))
        sizes = iter([own for own, size in zip(row.layout, source.shape, strict=True) if size != 1])
        return Row(row.value, tuple(1 if size == 1 else next(sizes) for size in result.shape))

    def _reduce(
        self, name: str, result: Tensor, source: Tensor, dim: Any = None, *_: Any, **__: Any
    ) -> Row:
        program, (value, layout) = self.program, self._as(self.row(source), False)
        reduced = (
            {axis % source.ndim for axis in dim} if dim and source.ndim else range(source.ndim)
        )
        present = [axis for axis, size in enumerate(layout) if size != 1]
        kept = tuple(1 if axis in reduced else size for axis, size in enumerate(layout))
        if squeezed(kept) != squeezed(layout):
            axes = tuple(range(len(program[value].shape)))
            if squeezed(kept):
                value = program.reshape(value, squeezed(layout))
                axes = tuple(at for at, axis in enumerate(present) if axis in reduced)
            value = program.add(_REDUCTIONS[name], squeezed(kept), value, detail=axes)
        if result.ndim < source.ndim:
            kept = tuple(size for axis, size in enumerate(kept) if axis not in reduced)
        repeats = math.prod(source.shape[axis] for axis in reduced if axis not in present)
        row = self._map("mul", Row(value, kept), self.row(repeats if name == "sum" else 1))
        return self._as(row, result.dtype == torch.bool)
