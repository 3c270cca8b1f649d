"""Bands: attention's keys, copied from one table by concatenations, pads and slices.

    padded = cat([zeros, blocks, zeros], 1);   cat([padded[:, :-2], padded[:, 1:-1], ...], -2)

Such calls move whole rows of [..., heads, rows, size], the same for each head. Run on the rows'
numbers they tell where each key lies, so that a kernel can read it from the table.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from meshfuse.graph.calls import Call
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import as_concatenation, functional, is_float
from meshfuse.graph.values import fixed_size, same_shape, tensor

_HEADS, _FEATURES = -3, -1
_MAX_STEPS = 64  # a table that is read twice by each of many steps would make the text explode
_MOVES = (
    "zeros",
    "new_zeros",
    "zeros_like",
    "getitem",
    "pad",
    "roll",
    "reshape",
    "view",
    "flatten",
)


class Band(NamedTuple):
    table: Node
    steps: str  # as JSON, for `ops.mask_plan`
    members: list[Node]


def _moves_rows(axis: Any, rank: int) -> bool:
    return isinstance(axis, int) and axis % rank - rank not in (_HEADS, _FEATURES)


def _slices(key: Any, rank: int) -> list[list[int | None]] | None:
    entries = list(key) if isinstance(key, tuple) else [key]
    if Ellipsis in entries:
        at = entries.index(Ellipsis)
        entries[at : at + 1] = [slice(None)] * (rank - len(entries) + 1)
    if not all(isinstance(entry, slice) for entry in entries):
        return None
    bounds = [[entry.start, entry.stop, entry.step] for entry in entries]
    is_fixed = not any(isinstance(bound, Node) for each in bounds for bound in each)
    cut = (axis for axis, entry in enumerate(entries) if entry != slice(None))
    return bounds if is_fixed and all(_moves_rows(axis, rank) for axis in cut) else None


@dataclass
class _Reader:
    effects: Effects
    tables: set[Node] = field(default_factory=set)
    members: list[Node] = field(default_factory=list)
    copies: bool = False

    def read(self, node: Node) -> list[Any]:
        if len(self.members) < _MAX_STEPS and (step := self._step(node)):
            self.members.append(node)
            self.copies |= step[0] in ("cat", "pad", "roll")
            return step
        self.tables.add(node)
        return ["table"]

    def _step(self, node: Node) -> list[Any] | None:
        value = tensor(node)
        if joined := as_concatenation(node, self.effects):
            pieces, axis = joined
            is_plain = all(tensor(piece).dtype == value.dtype for piece in pieces)
            if is_plain and _moves_rows(axis, value.ndim):
                return ["cat", [*map(self.read, pieces)], axis]
        call = functional(node, self.effects, *_MOVES)
        if call and call.name in ("zeros", "new_zeros"):
            *leading, rows = map(fixed_size, (*value.shape[:_HEADS], value.shape[-2]))
            return None if None in (*leading, rows) else ["zeros", [*leading, 1, rows, 1]]
        if not call or not is_float(call.first) or tensor(call.first).dtype != value.dtype:
            return None
        how = self._how(call)
        return how and [how[0], self.read(call.first), *how[1:]]

    @staticmethod
    def _how(call: Call) -> list[Any] | None:
        """The name of a step that has one operand, and its arguments."""
        value, source = tensor(call.node), tensor(call.first)
        if call.name == "zeros_like":
            return ["zeros_like"]
        if call.name == "getitem":
            slices = _slices(call.argument(1), source.ndim)
            return None if slices is None else ["slice", slices]
        if call.name == "pad":
            widths = call.argument(1, "pad")
            is_zeros = call.argument(2, "mode", default="constant") == "constant"
            if not is_zeros or call.argument(3, "value") or not isinstance(widths, list | tuple):
                return None
            padded = ((-1 - at // 2, width) for at, width in enumerate(widths) if width != 0)
            is_plain = all(isinstance(n, int) and _moves_rows(at, value.ndim) for at, n in padded)
            return ["pad", list(widths)] if is_plain else None
        if call.name == "roll":
            shift, axis = call.argument(1, "shifts"), call.argument(2, "dims")
            is_plain = isinstance(shift, int) and _moves_rows(axis, value.ndim)
            return ["roll", shift, axis] if is_plain else None
        joins_batches = value.ndim == 4 <= source.ndim
        return (
            ["flatten"]
            if joins_batches and same_shape(value.shape[1:], source.shape[-3:])
            else None
        )


def as_band(node: Node, effects: Effects) -> Band | None:
    """`node` is [batch, heads, keys, size]."""
    reader = _Reader(effects)
    steps = reader.read(node)
    if len(reader.tables) != 1 or not reader.copies:
        return None
    return Band(reader.tables.pop(), json.dumps(steps), reader.members)
