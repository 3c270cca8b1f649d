"""Finding where a message is linear in a thin linear's result (see `thin_linears`).

The search follows that result forward through sums, products and views. Each way has to end in a
dot product with a gathered row or a parameter, or in a root that sums it with one weight for each
head. The program is then recorded with zero in the linear's place, and each end gets a term that
makes up for it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.values import is_one, tensor
from meshfuse.passes import profit
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.steps import Kind, features, number
from meshfuse.passes.fuse.messages.thin_linears import ThinLinear

_MAX_WAYS = 4  # each costs a matmul on the nodes


@dataclass(frozen=True)
class Way:
    """The linear's result reaches `end` in the shape [*heads, size], times some factors."""

    thin: ThinLinear
    end: Node
    shape: tuple[int, ...] = ()  # empty until a factor or the end settles it
    scale: float = 1.0
    # Those with one number for each head, each with its reader and whether it divides.
    factors: tuple[tuple[Node, Node, bool], ...] = ()
    partner: tuple[Node, Node] | None = None  # the factor with a whole row, and its reader


def _times(way: Way, factor: Any, reader: Node, divides: bool, region: Region) -> Way | None:
    """`way` with one more factor, or None if the fold cannot take it."""
    step = region.steps[reader]
    if factor not in step.rows and factor not in step.parameters:
        by = number(factor) if isinstance(factor, Node) else factor
        return replace(way, scale=way.scale * (1 / by if divides else by)) if by else None
    shape, given = features(reader, step.axis), tensor(factor)
    if way.shape not in ((), shape):
        return None
    way = replace(way, shape=shape)
    if not given.ndim or is_one(given.shape[-1]):
        return replace(way, factors=(*way.factors, (factor, reader, divides)))
    if divides or not given.is_floating_point():
        return None
    inner = region.steps.get(factor) if factor in step.rows else None
    if inner and (call := call_named(factor, "mul", "div")) and not factor.kwargs:  # q * scale
        first = _times(way, factor.args[0], factor, False, region)
        return first and _times(first, factor.args[1], factor, call.name == "div", region)
    is_loaded = factor in step.parameters or (inner and inner.gather and not inner.rows)
    is_whole = features(factor, max(given.ndim - len(shape), 0) - 1) == shape
    return (
        replace(way, partner=(factor, reader))
        if is_loaded and is_whole and not way.partner
        else None
    )


def _through(way: Way, reader: Node, region: Region) -> list[Way] | None:
    """`way` after `reader`, once for each time that `reader` reads its end."""
    step, source = region.steps[reader], way.end
    call, way = as_call(reader), replace(way, end=reader)
    size = math.prod(features(source, step.rows[source]))
    if call is None or step.reduction or math.prod(features(reader, step.axis)) != size:
        return None
    if step.kind is Kind.VIEW:
        return None if call.name == "detach" else [way]
    if call.name == "neg":
        return [replace(way, scale=-way.scale)]
    if reader.kwargs or len(reader.args) != 2 or call.name not in ("add", "sub", "mul", "div"):
        return None
    ways: list[Any] = []
    for at in (at for at in (0, 1) if reader.args[at] is source):
        if call.name in ("add", "sub"):
            ways.append(replace(way, scale=-way.scale) if at and call.name == "sub" else way)
        elif at and call.name == "div":
            return None
        else:
            ways.append(_times(way, reader.args[1 - at], reader, call.name == "div", region))
    return None if None in ways else ways


def _ending(way: Way, reader: Node, region: Region) -> Way | None:
    """`way`, if `reader` is an end that the fold can take."""
    step = region.steps[reader]
    shape = features(way.end, step.rows[way.end])
    if step.reduction and reader not in region.on_segments:
        fits = step.reduction.kind in ("sum", "mean") and way.partner is None
        return replace(way, end=reader, shape=way.shape or shape) if fits else None
    if (call := call_named(reader, "sum")) and way.partner and way.shape == shape:
        axes, rank = call.argument(1, "dim", "axis"), tensor(way.end).ndim
        axes = axes if isinstance(axes, list | tuple) else [axes]
        if len(axes) == 1 and axes[0] in (-1, rank - 1):
            return replace(way, end=reader)
    return None


def ways_of(node: Node, region: Region) -> list[Way] | None:
    """None unless `node` is a thin linear that need not be computed for each edge."""
    steps = region.steps
    if len(steps[node].linears) != 1 or steps[node].rows:
        return None
    [thin] = steps[node].linears
    pending, ways = [Way(thin, node)], list[Way]()
    while pending:
        way = pending.pop()
        if way.end in region.edge_results or len(pending) + len(ways) >= _MAX_WAYS:
            return None
        for reader in (u for u in way.end.users if u in steps and way.end in steps[u].rows):
            if ended := _ending(way, reader, region):
                ways.append(ended)
            elif further := _through(way, reader, region):
                pending += further
            else:
                return None
    least = profit.FOLD_MIN_WIDENING * (thin.depth + thin.has_bias)
    return ways if all(least <= way.shape[-1] <= profit.FOLD_MAX_HEAD for way in ways) else None
