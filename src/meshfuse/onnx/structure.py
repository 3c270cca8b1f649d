"""A graph's nodes in an order in which they can run, with its functions inlined."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable

from onnx import GraphProto, ModelProto, NodeProto, checker, inliner

from meshfuse.onnx.errors import ModelError
from meshfuse.onnx.limits import MAX_FUNCTION_DEPTH, MAX_NODES
from meshfuse.onnx.reading import branches

_NAMES_SHOWN = 5


def describe(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def inlined(model: ModelProto) -> ModelProto:
    """The nodes are counted first: functions that call each other twice grow exponentially."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise ModelError(f"its functions are cyclic, or nest over {MAX_FUNCTION_DEPTH} deep")
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in bodies and key not in counts:
                counts[key] = count(bodies[key], depth + 1)
            total += (counts.get(key) or 1) + sum(count(g.node, depth + 1) for g in branches(node))
        return total

    if (total := count(model.graph.node, 0)) > MAX_NODES:
        raise ModelError(f"it has {total:,} nodes, past the limit of {MAX_NODES:,}")
    if not counts:
        return model
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, checker.ValidationError) as error:
        raise ModelError(f"its functions cannot be inlined: {str(error)!r}") from error


def _given(graph: GraphProto) -> set[str]:
    return {value.name for value in graph.input} | {value.name for value in graph.initializer}


def reads(node: NodeProto) -> set[str]:
    """Its inputs, and what its branches take from outside."""
    names = set(node.input)
    for graph in branches(node):
        used = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= used - _given(graph).union(*(inner.output for inner in graph.node))
    return names - {""}


def ordered(graph: GraphProto, outer: Container[str]) -> list[tuple[int, NodeProto]]:
    """Each node with its position in the file, whose order is kept where it can be."""
    nodes, given = list(graph.node), _given(graph)
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise ModelError(f"the value {name!r} is defined twice")
            makers[name] = position
    for value in graph.output:
        if value.name not in makers and value.name not in given and value.name not in outer:
            raise ModelError(f"nothing defines the output {value.name!r}")

    waiting, readers = [0] * len(nodes), defaultdict(list)
    for position, node in enumerate(nodes):
        for name in reads(node):
            if name in makers:
                waiting[position] += 1
                readers[makers[name]].append(position)
            elif name not in given and name not in outer:
                raise ModelError(f"{describe(node)} reads {name!r}, which nothing defines")
    ready, order = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        order.append(position := heapq.heappop(ready))
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [describe(node) for node, count in zip(nodes, waiting, strict=True) if count]:
        raise ModelError(f"its graph is cyclic, at or before {', '.join(stuck[:_NAMES_SHOWN])}")
    return [(position, nodes[position]) for position in order]
