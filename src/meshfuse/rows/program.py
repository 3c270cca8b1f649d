"""A row program: a list of values, each computed from earlier ones, for one edge.

A value's shape is that of one row. It has no edge axis, no batch axis, and no axis of size one.

| Operation                             | Its `detail`                                            |
|---------------------------------------|---------------------------------------------------------|
| `load`                                | A tensor's slot, and which of its rows (see `Source`)   |
| `constant`                            | The number                                              |
| `add`, `exp`, `where`, ...            | None. The operands broadcast                            |
| `round`                               | The name of a dtype to round to                         |
| `align`, `broadcast`, `reshape`       | None. `align` alone adds axes of size one               |
| `sum`, `max`, `min`                   | The feature axes to reduce                              |
| `segment_sum`, `_mean`, `_max`, `_min`| An index's number, and the result of an empty segment   |
| `dense`, `outer`                      | See `dense.recording`                                   |

A segment's reduction is a value of each edge in that segment, so it needs no gather to read it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch

Shape = tuple[int, ...]
# The row that an edge reads: its own, the only one, or the one that the numbered index names.
Source = Literal["edge", "parameter"] | int

FEATURE_REDUCTIONS = ("sum", "max", "min")
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not")
STEPS = ("ceil", "floor", "rint", "trunc")
# These have the same name in ATen and in CUDA's libdevice.
LIBRARY = """
    acos acosh asin asinh atan atan2 atanh copysign cosh erfc erfinv exp2 expm1 fmod hypot lgamma
    log10 log1p log2 pow sinh tan tanh trunc
""".split()
_NOT_POINTWISE = {*"load constant align broadcast reshape dense outer".split(), *FEATURE_REDUCTIONS}


class UnsupportedError(Exception):
    """A row program cannot express this work."""


class Value(NamedTuple):
    op: str
    shape: Shape
    operands: tuple[int, ...] = ()  # positions of earlier values
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_over_segments(self) -> bool:
        return self.op.startswith("segment_")

    @property
    def is_reduction(self) -> bool:
        return self.op in FEATURE_REDUCTIONS or self.is_over_segments

    @property
    def is_pointwise(self) -> bool:
        return self.op not in _NOT_POINTWISE and not self.is_over_segments


class Output(NamedTuple):
    """A value that is written: for each segment, for each edge, or summed over all edges."""

    value: int
    kind: Literal["segments", "edges", "total"]
    dtype: str


def dtype_name(dtype: torch.dtype) -> str:
    """As a program's text spells it."""
    return str(dtype).removeprefix("torch.")


def padded(shape: Shape) -> Shape:
    """The sides of a Triton tile are powers of two."""
    return tuple(1 << (size - 1).bit_length() for size in shape)


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


class Program:
    """Adding a value that is there already returns the earlier one."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._positions: dict[str, int] = {}

    def __getitem__(self, position: int) -> Value:
        return self.values[position]

    def add(self, op: str, shape: Shape, *operands: int, detail: Any = None) -> int:
        value = Value(op, shape, operands, detail)
        # By its text, in which NaN equals NaN and 0.0 is not -0.0.
        position = self._positions.setdefault(repr(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position

    def constant(self, number: float) -> int:
        return self.add("constant", (), detail=number if type(number) is bool else float(number))

    def is_constant(self, position: int, number: float) -> bool:
        return self[position].op == "constant" and self[position].detail == number

    def is_boolean(self, position: int) -> bool:
        value = self[position]
        if value.op in ("align", "broadcast", "reshape", "where"):
            return self.is_boolean(value.operands[-1])
        return value.op in PREDICATES or (value.op == "constant" and type(value.detail) is bool)

    def align(self, position: int, shape: Shape) -> int:
        """The value with axes of size one added, so that it broadcasts as `shape` would."""
        is_ready = self[position].shape == shape or self[position].op == "constant"
        return position if is_ready else self.add("align", shape, position)

    def reshape(self, position: int, shape: Shape) -> int:
        """Where it can, this loads the rows in the new shape instead of moving them on chip."""
        if (laid_out := self._loaded_as(position, shape)) is not None:
            return laid_out
        if any(padded(each)[1:] != each[1:] for each in (self[position].shape, shape)):
            raise UnsupportedError("it reshapes rows whose sides are not powers of two")
        return self.add("reshape", shape, position)

    def _loaded_as(self, position: int, shape: Shape) -> int | None:
        value = self[position]
        if value.shape == shape or value.op == "constant":
            return position
        if value.op == "load":
            return self.add("load", shape, detail=value.detail)
        if value.op == "align" and value.size == 1:
            return self.align(value.operands[0], (1,) * len(shape))
        if not value.is_pointwise:
            return None
        operands: list[Any] = [self._loaded_as(operand, shape) for operand in value.operands]
        if None in operands:
            return None
        return self.add(value.op, shape, *operands, detail=value.detail)

    def renumber_loads(self, slots: Mapping[int, int]) -> None:
        """Once the program is complete."""
        for at, value in enumerate(self.values):
            if value.op == "load":
                slot, source = value.detail
                self.values[at] = value._replace(detail=(slots.get(slot, slot), source))

    def cone(
        self, positions: Iterable[int], stops_at: Callable[[int], bool] = lambda _: False
    ) -> list[int]:
        """These values and all that they are computed from, in order."""
        found: set[int] = set()
        pending = list(positions)
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                pending += () if stops_at(position) else self[position].operands
        return sorted(found)
