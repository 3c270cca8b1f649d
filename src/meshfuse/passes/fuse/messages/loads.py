"""The tensors and the indices that a row program reads, noted while it is recorded.

Nothing is edited here. Each tensor is noted as a function that will put it into the graph, since
some are new: the columns of a thin linear, or the mask of a dropout.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse.graph.recognise.spellings import Gather, SegmentReduction
from meshfuse.graph.values import Size, is_one, same_size, tensor
from meshfuse.passes.fuse.messages.emit import Emitter, folded_depth
from meshfuse.passes.fuse.messages.steps import Step, one_row, parameter_row
from meshfuse.passes.fuse.messages.thin_linears import ThinLinear
from meshfuse.rows.program import Source
from meshfuse.rows.recorder import Recorder

Emit = Callable[[Emitter], Node]


class Index(NamedTuple):
    node: Node
    size: Size  # of the axis that it indexes
    wrap: bool


class Operand(NamedTuple):
    emit: Emit | None  # None for what the operator projects from another operand
    source: Source
    shape: tuple[int, ...]  # of the tensor that stands for it while recording
    features: int  # how many of those axes are features
    dtype: torch.dtype = torch.float32
    requires_grad: bool = False
    is_batched: bool = False  # whether each member of a batch has its own
    is_expanded: bool = False  # whether those are all the same memory


class Loads:
    """Each method returns the tensor of one row that stands for an operand."""

    def __init__(self, recorder: Recorder, has_backward: bool) -> None:
        self._recorder, self._has_backward = recorder, has_backward
        self._slots: dict[Hashable, int] = {}
        self.operands: list[Operand] = []
        self.rows: list[Tensor] = []
        self.indices: list[Index] = []

    def load(self, key: Hashable, operand: Operand) -> Tensor:
        if (slot := self._slots.setdefault(key, len(self.rows))) == len(self.rows):
            is_mask = operand.dtype == torch.bool
            row = self._recorder.load(slot, operand.source, operand.shape, is_mask)
            self.rows.append(row.requires_grad_(operand.requires_grad and self._has_backward))
            self.operands.append(operand)
        return self.rows[slot]

    def slot(self, row: Tensor) -> int:
        return next(slot for slot, known in enumerate(self.rows) if known is row)

    def index(self, new: Index) -> int:
        """Its number. If any use of an index refuses negative entries, the program does."""
        for at, known in enumerate(self.indices):
            if known.node is new.node and same_size(known.size, new.size):
                self.indices[at] = known._replace(wrap=known.wrap and new.wrap)
                return at
        self.indices.append(new)
        return len(self.indices) - 1

    def existing(self, node: Node, source: Source, shape: tuple[int, ...], features: int) -> Tensor:
        given = tensor(node)
        axes = zip(given.shape[: -features - 1], given.stride(), strict=False)
        repeats = [same_size(stride, 0) for size, stride in axes if not is_one(size)]
        kind = given.dtype, given.requires_grad, bool(repeats), any(repeats)
        operand = Operand(lambda _: node, source, shape, features, *kind)
        return self.load((node, source, features), operand)

    def operand(self, node: Node, step: Step, source: Source = "edge") -> Tensor:
        """One that `step` reads from memory. `source` is for one that has rows."""
        if (count := step.parameters.get(node)) is not None:
            return self.existing(node, "parameter", parameter_row(node, count), count)
        shape = one_row(node, axis := step.rows[node])
        return self.existing(node, source, shape, len(shape) - axis - 1)

    def converted(self, node: Node, step: Step, dtype: torch.dtype) -> Tensor:
        """Rows that are converted to `dtype` before the program reads them."""
        emit = partial(Emitter.converted, x=node, dtype=dtype)
        shape, is_trained = one_row(node, axis := step.rows[node]), tensor(node).requires_grad
        operand = Operand(emit, "edge", shape, len(shape) - axis - 1, dtype, is_trained)
        return self.load((node, dtype), operand)

    def index_of(self, gather: Gather) -> int:
        return self.index(Index(gather.index, tensor(gather.table).shape[gather.dim], gather.wrap))

    def segments_of(self, reduction: SegmentReduction) -> int:
        segments = tensor(reduction.node).shape[reduction.dim]
        return self.index(Index(reduction.index, segments, reduction.wrap))

    def gathered(self, gather: Gather) -> Tensor:
        shape = one_row(gather.node, gather.dim)
        count = len(shape) - gather.dim - 1
        return self.existing(gather.table, self.index_of(gather), shape, count)

    def dropout_mask(self, dropout: Node, shape: tuple[int, ...], features: int) -> Tensor:
        emit = partial(Emitter.dropout_mask, dropout=dropout)
        return self.load(dropout, Operand(emit, "edge", shape, features, torch.bool))

    def feature(self, thin: ThinLinear, at: int) -> Tensor:
        """One of the few features of the edge."""
        emit, x = partial(Emitter.feature, x=thin.x, at=at), tensor(thin.x)
        operand = Operand(emit, "edge", (1,) * (thin.axis + 1), 0, x.dtype, x.requires_grad)
        return self.load((thin.x, "feature", at), operand)

    def weight_column(self, thin: ThinLinear, at: int) -> Tensor:
        """The bias comes after the weight's columns."""
        emit = partial(Emitter.weight_column, thin=thin, at=at)
        operand = Operand(emit, "parameter", (thin.width,), 1, requires_grad=thin.is_trained)
        return self.load((thin, at), operand)

    def padded_features(self, thin: ThinLinear) -> Tensor:
        """All of the edge's few features, for a linear that is folded."""
        emit, x = partial(Emitter.padded_features, thin=thin), tensor(thin.x)
        shape = (*[1] * (thin.axis + 1), folded_depth(thin))
        return self.load(thin, Operand(emit, "edge", shape, 1, requires_grad=x.requires_grad))

    def projection(self, row: Tensor, thin: ThinLinear) -> Tensor:
        """Each head of the operand `row`, times that head's rows of the linear's weight."""
        wide = self.operands[self.slot(row)]
        projected = wide._replace(
            emit=None,
            shape=(*wide.shape[:-1], folded_depth(thin)),
            dtype=torch.float32,
            requires_grad=wide.requires_grad or thin.is_trained,
        )
        return self.load(len(self.rows), projected)
