"""Putting the tensors that a row program loads into the graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse.graph.calls import Call
from meshfuse.graph.editor import Editor
from meshfuse.graph.recognise.spellings import Linear
from meshfuse.graph.values import tensor
from meshfuse.passes.fuse.messages.steps import number
from meshfuse.passes.fuse.messages.thin_linears import ThinLinear


def folded_depth(thin: ThinLinear) -> int:
    """Its features and a one for the bias, padded with zeros to whole 128-bit loads of float32."""
    return -(-(thin.depth + thin.has_bias) // 4) * 4


def dropout_chance(dropout: Node) -> float:
    chance = Call(dropout, "dropout", False).argument(1, "p", default=0.5)
    return float(number(chance) if isinstance(chance, Node) else chance)


class Emitter:
    """Each method returns a node, which it adds before `anchor` unless the graph has it already."""

    def __init__(self, editor: Editor, anchor: Node, stand_in: Callable[[Node], Node]) -> None:
        self._editor, self._anchor, self._stand_in = editor, anchor, stand_in
        self._emit: Callable[..., Node] = functools.partial(editor.emit, anchor)
        self._columns = functools.cache(self._unbind)
        self._blocks = functools.cache(
            lambda ln, widths: editor.emit_columns(anchor, ln, [*widths])
        )
        self._weight = functools.cache(self._composed_weight)
        self._weight_rows = functools.cache(self._transposed_weight)

    def _unbind(self, node: Node, axis: int) -> list[Node]:
        return self._editor.emit_items(self._anchor, self._emit("unbind", node, axis))

    def _composed_weight(self, thin: ThinLinear) -> Node:
        """[outputs, depth] in float32, with the bias as one more column."""
        whole: Any = None
        for layer in thin.layers:
            [weight] = self._editor.emit_columns(self._anchor, layer, [])
            weight = self._emit("float", weight)
            if whole is not None:  # by a multiply and a sum, which autocast leaves in float32
                terms = self._emit(operator.mul, self._emit("unsqueeze", weight, -1), whole)
                weight = self._emit("sum", terms, 1)
            elif thin.has_bias:
                weight = self._emit(F.pad, weight, [0, 1])
            if layer.bias is not None:
                bias = self._emit(F.pad, self._emit("unsqueeze", layer.bias, 1), [thin.depth, 0])
                weight = self._emit(operator.add, weight, bias)
            whole = weight
        return whole

    def weight_block(self, linear: Linear, widths: tuple[int, ...], at: int) -> Node:
        """The columns that multiply one piece of a concatenation."""
        return self._blocks(linear, widths)[at]

    def converted(self, x: Node, dtype: torch.dtype) -> Node:
        return self._emit("to", x, dtype)

    def feature(self, x: Node, at: int) -> Node:
        return self._columns(x, -1)[at]

    def weight_column(self, thin: ThinLinear, at: int) -> Node:
        return self._columns(self._weight_rows(thin), 0)[at]

    def _transposed_weight(self, thin: ThinLinear) -> Node:
        return self._emit("contiguous", self._emit("t", self._weight(thin)))

    def padded_features(self, thin: ThinLinear) -> Node:
        x = self._emit("float", thin.x)
        x = self._emit(F.pad, x, [0, 1], "constant", 1.0) if thin.has_bias else x
        spare = folded_depth(thin) - thin.depth - thin.has_bias
        return self._emit(F.pad, x, [0, spare]) if spare else x

    def head_weights(self, thin: ThinLinear, size: int) -> Node:
        """[heads, size, depth], in the dtype in which the program would multiply."""
        depth = folded_depth(thin)
        weight = self._emit(F.pad, self._weight(thin), [0, depth - thin.depth - thin.has_bias])
        dtype = tensor(thin.layers[0].node).dtype if len(thin.layers) == 1 else torch.float32
        return self._emit("to", self._emit("reshape", weight, [-1, size, depth]), dtype)

    def dropout_mask(self, dropout: Node) -> Node:
        """Drawn where and as the program draws it, but on ones in place of the values."""
        editor = self._editor
        ones = editor.emit(dropout, operator.add, self._stand_in(dropout), 1)
        drawn = editor.emit(
            dropout, F.dropout, ones, dropout_chance(dropout), True, like=tensor(ones)
        )
        editor.effects.forget(drawn)  # a random draw is never merged or moved
        return editor.emit(dropout, operator.ne, drawn, 0)
