"""Writing a region down as a program of scalars, by asking for each field of each result."""

import itertools
import math
from typing import NamedTuple

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.values import example, is_tensor, tensor
from meshfuse.passes import profit
from meshfuse.passes.simplify.elements.calls import (
    MAX_MATRIX_SIDE,
    Joined,
    Writers,
    shape_of,
)
from meshfuse.passes.simplify.elements.regions import Region
from meshfuse.rows.elements.lazy import Indices
from meshfuse.rows.elements.scalars import Scalars
from meshfuse.rows.elements.schedule import Block, Place, Store
from meshfuse.rows.program import Shape, UnsupportedError

MAX_FIELDS = 64  # of one result
MAX_NESTING = 150  # calls that each wait for the next; Python's stack has to hold them
MAX_VALUES = 50_000
MAX_OFFSET = (1 << 31) - (1 << 16)  # offsets are 32-bit, also those of a last block's idle rows
_NO_PRODUCT = "a product is not of each element's row by a shared matrix"

Operand = Node | Joined | Writers


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class Recording(NamedTuple):
    block: Block
    operands: dict[Operand, Layout]
    program: Scalars


def _layout(source: Operand) -> Layout:
    if isinstance(source, Writers):
        return Layout((source.size,), (1,), torch.int32)
    if isinstance(source, Joined):
        shape, dtype = list(shape_of(source.pieces[0])), tensor(source.pieces[0]).dtype
        shape[source.axis] = sum(shape_of(piece)[source.axis] for piece in source.pieces)
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Layout(tuple(shape), tuple(strides), dtype)
    if not is_tensor(source):
        raise UnsupportedError("it reads a tensor whose layout is not known")
    value = tensor(source)
    return Layout(shape_of(source), internals.size_hints(value.stride()), value.dtype)


def _require_short_offsets(shape: Shape, strides: Shape) -> None:
    extent = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    if max(math.prod(shape), extent - sum(strides)) >= MAX_OFFSET:
        raise UnsupportedError("a tensor is too large for 32-bit offsets")


class _Evaluator(Scalars):
    """The program that formulas write to. They ask it for the entries of their operands."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region, self._nesting = region, 0
        self._dtype = tensor(region.results[0]).dtype
        self._entries: dict[tuple[Operand, int, Indices], int] = {}
        self.sources: tuple[Node, ...] = ()  # of the call whose formula is being asked
        self.operands: dict[Operand, Layout] = {}

    def entry(self, source: Operand, item: int, at: Indices) -> int:
        if (key := (source, item, at)) not in self._entries:
            self._nesting += 1
            if self._nesting > MAX_NESTING or len(self.values) > MAX_VALUES:
                raise UnsupportedError("it is too long for one kernel")
            if isinstance(source, Joined) and len(source.pieces) == 1:
                self._entries[key] = self._load(source.pieces[0], at)
            elif isinstance(source, Node) and (step := self._region.steps.get(source)):
                self._require_dtype(getattr(example(source), "dtype", self._dtype))
                outer, self.sources = self.sources, step.sources
                self._entries[key] = step.formulas[item](self, at)
                self.sources = outer
            else:
                self._entries[key] = self._load(source, at)
            self._nesting -= 1
        return self._entries[key]

    def _require_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in (self._dtype, torch.bool, torch.int32, torch.int64):
            raise UnsupportedError(f"it mixes {dtype} with {self._dtype}")

    def _load(self, source: Operand, at: Indices) -> int:
        if source not in self.operands:
            self.operands[source] = layout = _layout(source)
            self._require_dtype(layout.dtype)
            _require_short_offsets(layout.shape, layout.strides)
        _, strides, dtype = self.operands[source]
        offset = self.index(0, zip(at, strides, strict=True))
        value = self.scalar("load", offset, detail=list(self.operands).index(source))
        if dtype == torch.bool:  # a program knows truth values by the operation that made them
            return self.scalar("not", self.scalar("not", value))
        return value

    def _fields(self, slot: int, node: Node, along: int, across: int | None) -> list[Store]:
        """With the elements on the axis `along`, and the columns on the axis `across`."""
        shape, strides, _ = _layout(node)
        sizes = [1 if axis in (along, across) else size for axis, size in enumerate(shape)]
        width, stride = (1, 1) if across is None else (shape[across], strides[across])
        if math.prod(sizes) > MAX_FIELDS or width > MAX_MATRIX_SIDE:
            raise UnsupportedError("a result has too many values for each element")
        stores = []
        for field in itertools.product(*map(range, sizes)):
            at = [*map(self.index, field)]
            at[along] = self.variable("element", shape[along])
            if across is not None:
                at[across] = self.variable("column", width)
            start = sum(index * step for index, step in zip(field, strides, strict=True))
            place = Place(slot, start, strides[along], stride)
            stores.append(Store(self.entry(node, 0, tuple(at)), width, place))
        return stores

    def stores(self, slot: int, node: Node) -> list[Store]:
        """The columns are on the axis along which a product's targets run, or else the densest."""
        shape, strides, dtype = _layout(node)
        if dtype != self._dtype or not dtype.is_floating_point:
            raise UnsupportedError("its results have different dtypes")
        _require_short_offsets(shape, strides)
        if self._region.elements not in shape:
            raise UnsupportedError("its results have different numbers of elements")
        along = shape.index(self._region.elements)
        axes = sorted((a for a in range(len(shape)) if a != along), key=lambda a: (-shape[a], -a))
        if not self._region.products:
            axes = sorted((a for a in axes if shape[a] > 1), key=strides.__getitem__)
            return self._fields(slot, node, along, next(iter(axes), None))
        problem, written_out = UnsupportedError(_NO_PRODUCT), None
        for tried, across in enumerate([*axes, None]):
            self._nesting = 0
            try:
                stores = self._fields(slot, node, along, across)
            except UnsupportedError as reason:
                problem = problem if tried else reason
                continue
            if self.has_product(stores):
                return stores
            written_out = written_out or stores  # as for the mean of a linear triangle's nodes
        if written_out is None:
            raise problem
        return written_out

    def has_product(self, stores: list[Store]) -> bool:
        return any(self[at].op == "product" for at in self.cone(store.value for store in stores))


def record(region: Region) -> Recording:
    program = _Evaluator(region)
    stores = [each for pair in enumerate(region.results) for each in program.stores(*pair)]
    if region.products and not program.has_product(stores):
        raise UnsupportedError(_NO_PRODUCT)
    program.undo_needless_sums(store.value for store in stores)
    block = Block(
        str(tensor(region.results[0]).dtype).removeprefix("torch."),
        region.elements,
        tuple(program.values),
        tuple(stores),
        tuple(layout.strides for layout in program.operands.values()),
        tuple(_layout(result)[:2] for result in region.results),
        profit.ELEMENTS_PHASE_SIZE,
    )
    return Recording(block, program.operands, program)
