"""Linears that widen a few features of each edge, and whether they can leave the edges altogether.

Such a linear `e = a W^T + b` is cheap, but its result is as large as any message. A row program
computes it from `a` with a multiply-add for each feature. Where the message is linear in `e`, as in
graph attention, it does not even do that (see `ops.heads`):

    (q * (k + e)).sum(-1)     ->   (q * k).sum(-1) + ((q W) * a).sum(-1)
    sum(p * (v + e))          ->   sum(p * v) + sum(p * a) W^T
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import Linear, as_linear, uncast
from meshfuse.graph.rowwise import RESHAPES
from meshfuse.graph.values import is_tensor, same_shape, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.passes import profit

_REARRANGEMENTS = (*RESHAPES, "repeat", "getitem", "select", "contiguous", "clone")


@dataclass(frozen=True)
class ThinLinear:
    """Linears with nothing between them, of which the first has few inputs."""

    layers: tuple[Linear, ...]
    axis: int
    between: tuple[Node, ...] = ()  # the calls from the first layer's result on

    @property
    def x(self) -> Node:
        return self.layers[0].x

    @property
    def depth(self) -> int:
        return int(tensor(self.x).shape[-1])

    @property
    def width(self) -> int:
        return int(tensor(self.layers[-1].node).shape[-1])

    @property
    def is_trained(self) -> bool:
        return any(tensor(node).requires_grad for node in self.parameters)

    @property
    def has_bias(self) -> bool:
        return any(layer.bias is not None for layer in self.layers)

    @property
    def parameters(self) -> list[Node]:
        return [n for layer in self.layers for n in (layer.weight, layer.bias) if n is not None]

    @property
    def inputs(self) -> list[Node]:
        return [self.x, *self.parameters]


def _width(node: Node) -> int:
    return internals.size_hint(tensor(node).shape[-1]) or 0


def _same_rows(node: Node, axis: int, effects: Effects) -> Node | None:
    """The tensor whose rows `node` holds, perhaps in another dtype or with axes of size one."""
    if internals.is_operator(node.target, snapshot):
        return node.all_input_nodes[0]
    call = call_named(node, *_REARRANGEMENTS)
    source = uncast(node, effects) or (call and effects.is_removable(node) and call.first)
    if not is_tensor(source) or not source or tensor(source).ndim <= axis + 1:
        return None
    if call and call.name == "getitem" and node.all_input_nodes != [source]:
        return None  # a gather
    rows = ([*t.shape[: axis + 1], t.shape[-1], t.numel()] for t in map(tensor, (source, node)))
    return source if same_shape(*rows) else None


def _thin(linear: Linear, axis: int, effects: Effects) -> ThinLinear | None:
    if tensor(linear.x).ndim != axis + 2:
        return None
    if 0 < _width(linear.x) <= profit.THIN_MAX_DEPTH:
        return ThinLinear((linear,), axis) if _width(linear.x) < _width(linear.node) else None
    between = [linear.x]
    while source := _same_rows(between[-1], axis, effects):
        between.append(source)
    first = as_linear(between[-1], effects)
    if first is None or not all(effects.same_mode(node, linear.node) for node in between):
        return None
    thin = _thin(first, axis, effects)
    return thin and ThinLinear((*thin.layers, linear), axis, (*thin.between, *between))


def as_thin_linear(node: Node, axis: int, effects: Effects) -> ThinLinear | None:
    linear = as_linear(node, effects)
    return _thin(linear, axis, effects) if linear else None


def split_terms(
    split: Any, axis: int, effects: Effects
) -> tuple[list[Node], list[ThinLinear], list[Node]] | None:
    """The gathered terms, thin linears and bias of a split linear; None if an input is wide."""
    gathered, inputs, weights, bias, _ = split.args
    pairs = zip(inputs, weights, strict=True)
    linears: list[Any] = [_thin(Linear(split, x, w, None, False), axis, effects) for x, w in pairs]
    is_alike = len(set(gathered)) == len(gathered) and tensor(split).ndim == axis + 2
    if None in linears or not is_alike:
        return None
    return list(gathered), linears, [] if bias is None else [bias]
