"""Printing a stage as the Triton functions that `kernels.graph.walk` calls.

Each value is computed as far out as it can be: once for the kernel if it reads only parameters,
once for a segment if it also reads that segment's row, and otherwise for each edge. A value's tile
is [items, *features], and has one edge of each item.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

from meshfuse.rows.program import FEATURE_REDUCTIONS, LIBRARY, Shape, Value, padded
from meshfuse.rows.schedule import Stage

# The functions of a stage, in the order in which the kernel takes them, with their parameters.
FUNCTIONS = {
    "read_parameters": "operands, ITEMS: tl.constexpr",
    "read_segments": "operands, fixed, segment, live",
    "read_edges": "operands, indices, edge",
    "take_edges": "outputs, fixed, own, loaded, sums, totals, edge, live",
    "write_segments": "outputs, partials, sums, item, length, counts",
    "write_totals": "outputs, totals, row",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PREFIX = {"neg": "-1.0 * ", "not": "~"}  # Triton negates by subtracting, which loses -0.0
_TRITONS = ("abs", "ceil", "cos", "erf", "floor", "log", "rsqrt", "sin", "where")
_TAKE_PRECISION = ("div", "exp", "expm1", "log1p", "ndtr", "sigmoid", "sqrt", "tanh")
NEUTRAL = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


class _Scope(IntEnum):
    CONSTANT = 0  # a scalar, with no axes at all
    PARAMETER = 1
    SEGMENT = 2
    EDGE = 3


def print_number(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def print_pointwise(op: str, names: Sequence[str], is_precise: bool) -> str:
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(names)
    if op in _PREFIX:
        return _PREFIX[op] + names[0]
    if op in (*LIBRARY, "rint") and op not in _TAKE_PRECISION:
        return f"libdevice.{op}({', '.join(names)})"
    arguments = [*names, *[str(is_precise)] * (op in _TAKE_PRECISION)]
    return f"{'tl.' * (op in _TRITONS)}{op}({', '.join(arguments)})"


def print_functions(parameters: dict[str, str], bodies: dict[str, list[str]]) -> str:
    """Triton functions, from the parameters and the lines of each name."""
    return "\n\n".join(
        f"@triton.jit\ndef {name}({parameters[name]}):\n"
        + "".join(f"    {line}\n" for line in lines)
        for name, lines in bodies.items()
    )


def print_tuple(items: Sequence[str], last: str = "0") -> str:
    """With one more item, since Triton cannot pass an empty tuple around."""
    return f"({', '.join([*items, last])},)"


def _spread(vector: str, shape: Shape) -> str:
    """A vector with an entry for each item, ready to broadcast against rows of `shape`."""
    return f"{vector}[:{', None' * len(shape)}]" if shape else vector


def _column(shape: Shape, axis: int) -> str:
    key = ", ".join(":" if at == axis else "None" for at in range(len(shape)))
    return f"tl.arange(0, {padded(shape)[axis]})[None, {key}]"


def _offsets(shape: Shape) -> str:
    """Of a row's elements from its start."""
    steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return " + ".join(f"{_column(shape, at)} * {step}" for at, step in enumerate(steps)) or "0"


def _mask(shape: Shape, live: str | None = None, axes: Sequence[int] | None = None) -> str:
    """Leaves out a tile's padding, and the items that are not `live`."""
    ragged = (at for at, size in enumerate(shape) if size != padded(shape)[at])
    conditions = [f"({_column(shape, at)} < {shape[at]})" for at in ragged if at in (axes or [at])]
    return " & ".join([_spread(live, shape), *conditions] if live else conditions) or "None"


def _address(tensor: str, row: str, stride: int, shape: Shape) -> str:
    return f"{tensor} + {_spread(row, shape)}.to(tl.int64) * {stride} + ({_offsets(shape)})"


class _Printer:
    def __init__(self, stage: Stage, strides: Sequence[int], accumulator: str) -> None:
        self._stage, self._strides, self._dtype = stage, strides, f"tl.{accumulator}"
        self._values = [value for value in stage.values if not value.is_over_segments]
        self._scopes: list[_Scope] = []
        for value in self._values:
            self._scopes.append(self._scope_of(value))

    def _scope_of(self, value: Value) -> _Scope:
        if value.op == "load":
            source = value.detail[1]
            return _Scope[source.upper()] if isinstance(source, str) else _Scope.EDGE
        least = _Scope.PARAMETER if value.op == "broadcast" else _Scope.CONSTANT
        return max([least, *(self._scopes[operand] for operand in value.operands)])

    def _in(self, *scopes: _Scope) -> list[int]:
        return [at for at, scope in enumerate(self._scopes) if scope in scopes]

    def _load(self, value: Value) -> str:
        slot, source = value.detail
        row = source if isinstance(source, str) else f"row{source}"
        address = _address(f"operands[{slot}]", row, self._strides[slot], value.shape)
        mask = _mask(value.shape, "live" if source == "segment" else None)
        return f"tl.load({address})" if mask == "None" else f"tl.load({address}, {mask}, other=0)"

    def _feature_reduction(self, value: Value) -> str:
        tile, shape = f"v{value.operands[0]}", self._values[value.operands[0]].shape
        if (mask := _mask(shape, axes=value.detail)) != "None":
            tile = f"tl.where({mask}, {tile}, {print_number(NEUTRAL[value.op])})"
        for axis in reversed(value.detail):
            tile = f"{'tl.sum' if value.op == 'sum' else f'reduce_{value.op}'}({tile}, {1 + axis})"
        return tile

    def _rearranged(self, value: Value) -> str:
        [operand] = value.operands
        tile, sides = f"v{operand}", ", ".join(map(str, padded(value.shape)))
        if value.op == "broadcast":
            return f"tl.broadcast({tile}, tl.zeros((1, {sides}), tl.int32))[0]"
        if value.op == "reshape":
            return f"tl.reshape({tile}, ({tile}.shape[0], {sides}))"
        if self._scopes[operand] is _Scope.CONSTANT:
            return tile
        return f"{tile}[:, {', '.join('None' if size == 1 else ':' for size in value.shape)}]"

    def _expression(self, value: Value) -> str:
        op, names = value.op, [f"v{operand}" for operand in value.operands]
        if op == "constant":
            dtype = "tl.int1" if type(value.detail) is bool else self._dtype
            return f"tl.full((), {print_number(value.detail)}, {dtype})"
        if op == "round":
            return f"{names[0]}.to(tl.{value.detail}).to({self._dtype})"
        if op in FEATURE_REDUCTIONS:
            return self._feature_reduction(value)
        if not value.is_pointwise:
            return self._rearranged(value)
        return print_pointwise(op, names, self._stage.is_precise)

    def _loads(self, scope: _Scope) -> list[int]:
        return [at for at in self._in(scope) if self._values[at].op == "load"]

    def _lines(self, scope: _Scope, loaded: Sequence[str] | None = None) -> list[str]:
        """Constants are written again in each function, so that the compiler can fold them."""
        loads = self._loads(scope)
        tiles = loaded or [self._load(self._values[at]) for at in loads]
        lines = [f"v{at} = {tile}.to({self._dtype})" for at, tile in zip(loads, tiles, strict=True)]
        computed = (at for at in self._in(scope, _Scope.CONSTANT) if at not in loads)
        return lines + [f"v{at} = {self._expression(self._values[at])}" for at in computed]

    def _handed_on(self, scope: _Scope) -> str:
        return print_tuple([f"v{at}" for at in self._in(scope)])

    def _taken(self, scope: _Scope, name: str) -> list[str]:
        return [f"v{at} = {name}[{number}]" for number, at in enumerate(self._in(scope))]

    def _outputs(self, kind: str) -> Iterator[tuple[int, int, Value]]:
        """The position among the outputs of each of this kind, and of its value."""
        for slot, output in enumerate(self._stage.outputs):
            if output.kind == kind:
                yield slot, output.value, self._stage.values[output.value]

    def _accumulators(self, kind: str) -> Iterator[tuple[str, int, Shape]]:
        """For each output of this kind: how it reduces, which value, and in what shape."""
        for _, at, value in self._outputs(kind):
            if kind == "total":
                yield "sum", at, value.shape
            else:
                yield value.op.removeprefix("segment_"), value.operands[0], value.shape

    def _initial(self, kind: str, items: str) -> str:
        tiles = [
            f"tl.full([{', '.join([items, *map(str, padded(shape))])}], "
            f"{print_number(NEUTRAL[how])}, {self._dtype})"
            for how, _, shape in self._accumulators(kind)
        ]
        return print_tuple(tiles, "tl.zeros((), tl.int32)")

    def _accumulated(self, kind: str, name: str) -> str:
        tiles = []
        for number, (how, at, shape) in enumerate(self._accumulators(kind)):
            old = f"{name}[{number}]"
            new = f"{old} + v{at}" if NEUTRAL[how] == 0 else f"{how}imum({old}, v{at})"
            tiles.append(f"tl.where({_spread('live', shape)}, {new}, {old})")
        return print_tuple(tiles, f"{name}[{len(tiles)}]")

    def read_parameters(self) -> list[str]:
        """Each item gets a copy, so that the tiles have the layout of those that they meet."""
        return [
            "parameter = tl.zeros([ITEMS], tl.int32)",
            *self._lines(_Scope.PARAMETER),
            f"return {self._handed_on(_Scope.PARAMETER)}, {self._initial('total', 'ITEMS')}",
        ]

    def read_segments(self) -> list[str]:
        sums = self._initial("segments", "segment.shape[0]")
        return [
            *self._taken(_Scope.PARAMETER, "fixed"),
            *self._lines(_Scope.SEGMENT),
            f"return {self._handed_on(_Scope.SEGMENT)}, {sums}",
        ]

    def read_edges(self) -> list[str]:
        loads = [self._values[at] for at in self._loads(_Scope.EDGE)]
        indices = sorted({value.detail[1] for value in loads} - {"edge"})
        rows = [f"row{k} = as_vector(tl.load(indices[{k}] + edge))" for k in indices]
        return [*rows, "edge = as_vector(edge)", f"return {print_tuple([*map(self._load, loads)])}"]

    def take_edges(self) -> list[str]:
        loaded = [f"loaded[{number}]" for number in range(len(self._loads(_Scope.EDGE)))]
        lines = self._taken(_Scope.PARAMETER, "fixed") + self._taken(_Scope.SEGMENT, "own")
        lines += self._lines(_Scope.EDGE, loaded)
        for slot, at, value in self._outputs("edges"):
            address = _address(f"outputs[{slot}]", "edge", value.size, value.shape)
            lines.append(f"tl.store({address}, v{at}, {_mask(value.shape, 'live')})")
        sums, totals = self._accumulated("segments", "sums"), self._accumulated("total", "totals")
        return [*lines, f"return {sums}, {totals}"]

    def write_segments(self) -> list[str]:
        lines = []
        for number, (slot, _, value) in enumerate(self._outputs("segments")):
            shape, is_mean = value.shape, value.op == "segment_mean"
            items = f"{_spread('item', shape)}, {_spread('length', shape)}, counts"
            places = f"outputs[{slot}], partials[{number}], {_offsets(shape)}, {_mask(shape)}"
            is_neutral = value.detail == NEUTRAL[value.op.removeprefix("segment_")]
            how = f"{value.size}, {None if is_neutral else print_number(value.detail)}, {is_mean}"
            lines.append(f"store_items(sums[{number}], {items}, {places}, {how})")
        return lines or ["pass"]

    def write_totals(self) -> list[str]:
        lines = ["row = tl.full([1], row, tl.int64)"]
        for number, (slot, _, value) in enumerate(self._outputs("total")):
            address = _address(f"outputs[{slot}]", "row", value.size, value.shape)
            total = f"tl.sum(totals[{number}], 0, keep_dims=True)"
            lines.append(f"tl.store({address}, {total}, {_mask(value.shape)})")
        return lines


def print_stage(stage: Stage, strides: Sequence[int], accumulator: str = "float32") -> str:
    """`strides` are the operands' row strides, which are compiled in."""
    printer = _Printer(stage, strides, accumulator)
    return print_functions(FUNCTIONS, {name: getattr(printer, name)() for name in FUNCTIONS})
