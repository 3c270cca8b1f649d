"""The spellings of LayerNorm and RMSNorm: one call, or elementary operations.

    d = x - mean(x);   d * rsqrt(mean(d * d) + eps) * weight + bias          (RMSNorm: d = x)

Casts between floating-point dtypes may stand anywhere in it. A statistic that something else reads
too simply stays in the graph.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.arguments import argument
from meshfuse.graph.calls import Call, call_named
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import as_add, functional, is_float, uncast
from meshfuse.graph.values import (
    example,
    is_one,
    same_shape,
    same_size,
    tensor,
    tensors_in,
    traced_number,
)
from meshfuse.ops.functional.norms import default_eps, functional_norm

_STEPS_TO_NORMALISE = 3  # a cast, the subtraction of the mean, and the division
_STEPS_AFTER_NORMALISING = 4  # that call, the weight, the bias and a cast


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or without `centre` RMSNorm, over the last `axes` axes. `node` is its result."""

    node: Node
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float | Node
    centre: bool
    axes: int
    members: tuple[Node, ...] = ()  # the other nodes that spell it

    @property
    def member_axes(self) -> int:
        """Along how many of x's first axes the weight or the bias varies."""
        shapes = (tensor(each).shape for each in (self.weight, self.bias) if each is not None)
        varying = (
            tensor(self.x).ndim - len(shape) + axis + 1
            for shape in shapes
            for axis, size in enumerate(shape[: -self.axes])
            if not is_one(size)
        )
        return max(varying, default=0)


def widens(node: Node, source: Node) -> bool:
    return tensor(node).dtype in (tensor(source).dtype, torch.float32)


@dataclass
class _Reader:
    """Each method looks through casts, and returns the operand of a pattern or None."""

    effects: Effects
    members: list[Node] = field(default_factory=list)
    axes: int = 0  # set by the first reduction

    def besides(self, result: Node) -> tuple[Node, ...]:
        return tuple(sorted(set(self.members) - {result}))

    def bare(self, node: Any) -> Any:
        while isinstance(node, Node) and (source := uncast(node, self.effects)):
            self.members.append(node)
            node = source
        return node

    def origin(self, node: Any) -> Any:
        """`node` before any casts that keep its values."""
        while (
            isinstance(node, Node)
            and (source := uncast(node, self.effects))
            and widens(node, source)
        ):
            self.members.append(node)
            node = source
        return node

    def call(self, node: Any, *names: str) -> Call | None:
        node = self.bare(node)
        call = functional(node, self.effects, *names) if is_float(node) else None
        if call is None or node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("rounding_mode"):
            return None
        self.members.append(node)
        return call

    def operands(self, node: Any, *names: str) -> tuple[Any, Any]:
        call = self.call(node, *names)
        if call is None or len(call.node.args) > 2:
            return None, None
        return call.first, call.argument(1, "other", "exponent")

    def power(self, node: Any, exponent: float, name: str) -> Any:
        if call := self.call(node, name):
            return call.first
        base, given = self.operands(node, "pow")
        return base if isinstance(given, int | float) and given == exponent else None

    def square(self, node: Any) -> Any:
        left, right = self.operands(node, "mul")
        return left if left is not None and left is right else self.power(node, 2, "square")

    def _reduces_rows(self, call: Call) -> bool:
        """Whether a reduction is over the same last axes as the others, and keeps those axes."""
        dims = call.argument(1, "dim", "axis")
        dims = [dims] if isinstance(dims, int) else dims
        if not is_float(call.first) or not isinstance(dims, list | tuple) or not dims:
            return False
        rank = tensor(call.first).ndim
        if not all(isinstance(dim, int) for dim in dims) or not rank:
            return False
        self.axes = self.axes or len(dims)
        is_last = sorted(dim % rank for dim in dims) == [*range(rank - self.axes, rank)]
        return is_last and next(tensors_in(example(call.node))).ndim == rank

    def item(self, node: Any, name: str, position: int) -> Call | None:
        """The call that returns `node` at this position of its tuple."""
        item = self.call(node, "getitem")
        call = call_named(item.first, name) if item and item.argument(1) == position else None
        if call is None or not self.effects.is_removable(call.node):
            return None
        self.members.append(call.node)
        return call

    def mean(self, node: Any) -> Any:
        call = self.call(node, "mean") or self.item(node, "var_mean", 1)
        return call.first if call and self._reduces_rows(call) else None

    def deviation(self, node: Any) -> Any:
        """x, if `node` is x - mean(x)."""
        left, right = self.operands(node, "sub", "subtract")
        x, averaged = self.origin(left), self.origin(self.mean(right))
        return x if x is not None and x is averaged else None

    def variance(self, node: Any) -> tuple[Any, bool]:
        """What `node` is the mean square of, and whether that is centred first."""
        if call := self.call(node, "var") or self.item(node, "var_mean", 0):
            correction = call.node.kwargs.get("correction", call.argument(2, "unbiased"))
            is_biased = correction is not None and correction == 0
            return self.origin(call.first) if is_biased and self._reduces_rows(call) else None, True
        squared = self.square(self.mean(node))
        centred = self.deviation(squared)
        return (self.origin(squared), False) if centred is None else (centred, True)

    def under_inverse_root(self, node: Any) -> Any:
        one, divisor = self.operands(node, "div", "true_divide")
        root = divisor if one in (1, 1.0) else self.power(node, -1, "reciprocal")
        return self.power(node, -0.5, "rsqrt") if root is None else self.power(root, 0.5, "sqrt")


def _is_parameter(node: Any, norm: Norm) -> bool:
    """Whether `node` is one row, or one for each member of an ensemble: [members, 1, width]."""
    x = tensor(norm.x)
    if not is_float(node) or tensor(node).device != x.device or tensor(node).ndim > x.ndim:
        return False
    leading, row = tensor(node).shape[: -norm.axes], tensor(node).shape[-norm.axes :]
    pairs = zip(reversed(leading), reversed(x.shape[: -norm.axes]), strict=False)
    fits = all(is_one(own) or same_size(own, whole) for own, whole in pairs)
    return fits and same_shape(row, x.shape[-norm.axes :]) and all(map(is_one, leading[-1:]))


def _with_scaled(norm: Norm, scaled: Any, reader: _Reader) -> Norm | None:
    """Return `norm` if `scaled` is the value that it normalises, alone or times a weight."""
    left, right = reader.operands(scaled, "mul")
    for rows, weight in ((scaled, None), (left, right), (right, left)):
        found = reader.deviation(rows) if norm.centre else reader.origin(rows)
        if found is norm.x and (rows is scaled or _is_parameter(weight, norm)):
            return replace(norm, weight=weight, members=reader.besides(norm.node))
    return None


def _spelled_out(node: Node, effects: Effects) -> Norm | None:
    if (call := functional(node, effects, "mul", "div", "true_divide")) is None:
        return None
    left, right = _Reader(effects).operands(node, call.name)
    for scaled, spread in [(left, right), (right, left)][: 2 if call.name == "mul" else 1]:
        reader = _Reader(effects)
        is_inverse = call.name == "mul"
        shifted = (
            reader.under_inverse_root(spread) if is_inverse else reader.power(spread, 0.5, "sqrt")
        )
        variance, eps = reader.operands(shifted, "add")
        variance, eps = (variance, eps) if traced_number(variance) is None else (eps, variance)
        x, centre = reader.variance(variance)
        if is_float(x) and traced_number(eps) is not None:
            norm = Norm(node, x, None, None, eps, centre, reader.axes)
            if found := _with_scaled(norm, scaled, reader):
                return found
    return None


def _one_call(node: Node, effects: Effects) -> Norm | None:
    reader = _Reader(effects)
    is_cast = uncast(node, effects) is not None
    if node.target is functional_norm:
        names = "x", "shape", "weight", "bias", "eps", "centre"
        x, shape, weight, bias, eps, centre = (argument(node, name) for name in names)
    elif call := functional(node, effects, "layer_norm", "rms_norm") or (
        None if is_cast else reader.item(node, "native_layer_norm", 0)
    ):
        x, shape, centre = (
            call.first,
            call.argument(1, "normalized_shape"),
            call.name != "rms_norm",
        )
        weight, bias = call.argument(2, "weight"), call.argument(3, "bias") if centre else None
        eps = call.argument(4, "eps", default=1e-5) if centre else call.argument(3, "eps")
    else:
        return None
    if not all(is_float(operand) for operand in (node, x, weight, bias) if operand is not None):
        return None
    if not isinstance(shape := example(shape) if isinstance(shape, Node) else shape, list | tuple):
        return None
    if eps is not None and traced_number(eps) is None:
        return None
    source, eps = reader.origin(x), default_eps(tensor(x).dtype) if eps is None else eps
    return Norm(node, source, weight, bias, eps, centre, len(shape), reader.besides(node))


def _one_further(norm: Norm, effects: Effects) -> Norm | None:
    """Extend `norm` by its only reader, if that is a cast, or a weight or bias that it lacks."""
    if len(norm.node.users) != 1:
        return None
    [user] = norm.node.users
    longer = replace(norm, node=user, members=(*norm.members, norm.node))
    if not is_float(user) or not effects.same_mode(norm.node, user):
        return None
    if uncast(user, effects) is norm.node:
        return longer if tensor(user).dtype != torch.float64 else None
    factors, terms = _Reader(effects).operands(user, "mul"), as_add(user, effects) or ()
    operands = [operand for operand in (*factors, *terms) if operand not in (None, norm.node)]
    if len(operands) != 1 or norm.bias is not None or not _is_parameter(operands[0], norm):
        return None
    if terms:
        return replace(longer, bias=operands[0])
    return replace(longer, weight=operands[0]) if norm.weight is None else None


def as_norm(node: Node, effects: Effects) -> list[Norm]:
    """The ways to read a norm that normalises at `node`.

    The first takes in the most of the casts, weight and bias that follow, and the last the least.
    """
    readings = [_one_call(node, effects) or _spelled_out(node, effects)]
    while (last := readings[0]) is not None:
        readings.insert(0, _one_further(last, effects))
    return [norm for norm in readings if norm]


def is_normalised(x: Node, effects: Effects) -> bool:
    """Whether a norm reads `x`. One that is spelled out normalises a few calls further on."""
    edge = [x]
    for _ in range(_STEPS_TO_NORMALISE):
        edge = [user for node in edge for user in node.users]
        if any(found.x is x for node in edge for found in as_norm(node, effects)):
            return True
    return False


def is_result_of_norm(node: Node, effects: Effects) -> bool:
    edge = [node]
    for _ in range(_STEPS_AFTER_NORMALISING):
        if any(found.node is node for each in edge for found in as_norm(each, effects)):
            return True
        edge = [source for each in edge for source in each.all_input_nodes]
    return False
