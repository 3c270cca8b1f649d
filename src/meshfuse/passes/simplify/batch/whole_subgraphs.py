"""Finding whole subgraphs that differ only in their lengths, and have many results.

Code that keeps each field in an array of its own gives a boundary dozens of results, which share
work and look like each other. Searching back from one result cannot tell which belong together.
So the graph is cut into *parts*: sets of calls that are connected by their rows, along the first
axis. Parts that make the same calls in the same order are then joined as wholes.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.motion import closure
from meshfuse.graph.values import is_view
from meshfuse.passes.simplify.batch.grow_from_results import Structure


@dataclass
class Part:
    # In the graph's order. For each call, its operands and whether they have the rows.
    calls: dict[Node, list[tuple[Node, bool]]]

    def inputs(self) -> set[Node]:
        read = (node for operands in self.calls.values() for node, has_rows in operands if has_rows)
        return {node for node in read if node not in self.calls}

    def results(self) -> set[int]:
        """The positions of the calls whose memory is read from outside."""
        exposed: set[Node] = set()
        found = set()
        for at, node in reversed(list(enumerate(self.calls))):
            if node in exposed or any(user not in self.calls for user in node.users):
                if is_view(node):
                    exposed.update(node.all_input_nodes)
                else:
                    found.add(at)
        return found


def _readers(node: Node) -> list[Node]:
    """The calls that read `node`. As in `operands_of`, this looks through an `unbind`."""
    through = (user.users if call_named(user, "unbind") else [user] for user in node.users)
    return [reader for readers in through for reader in readers]


def _forked_parts(nodes: Sequence[Node], structure: Structure) -> list[Part]:
    """The parts in which some value is read twice, in order. Any other part has one result."""
    operands = functools.cache(structure.along_first_axis)

    @functools.cache
    def sources(node: Node) -> set[Node]:
        return {operand for operand, has_rows in operands(node) if has_rows}

    def neighbours(node: Node) -> list[Node]:  # symmetric, so that parts never overlap
        return [*sources(node), *[user for user in _readers(node) if node in sources(user)]]

    parts: dict[Node, Part] = {}  # by their first calls
    seen: set[Node] = set()
    for node in nodes:
        if node not in seen and len(_readers(node)) > 1:
            seen.update(members := closure([node], neighbours))
            if calls := {member: found for member in members if (found := operands(member))}:
                parts[next(iter(calls))] = Part(calls)
    return [parts[first] for first in sorted(parts)]


def _outline(part: Part, structure: Structure) -> Hashable:
    """A key that is equal for parts which can be joined.

    It includes each call's depth in the graph, so a call never depends on its counterpart in
    another part.
    """
    numbers: dict[Node, int] = {}
    lines = []
    for node, operands in part.calls.items():
        sources = [
            numbers.setdefault(operand, len(numbers)) if has_rows else operand
            for operand, has_rows in operands
        ]
        numbers[node] = len(numbers)
        lines.append((structure.role(node), *sources))
    return tuple(lines)


def _ends(part: Part, structure: Structure) -> int:
    """Count the results of `part`.

    Fields that are stacked again do not count, because the search from the stack finds them.
    """
    return sum(
        any(user not in part.calls and not structure.passes_on(user, node) for user in node.users)
        for node in part.calls
    )


def find_whole_subgraphs(
    nodes: Sequence[Node], structure: Structure, min_results: int
) -> Iterator[list[Part]]:
    """Sets of two or more parts that make the same calls in the same order."""
    alike: dict[Hashable, list[Part]] = defaultdict(list)
    for part in _forked_parts(nodes, structure):
        if len(part.calls) > min_results and _ends(part, structure) >= min_results:
            alike[_outline(part, structure)].append(part)
    return (parts for parts in alike.values() if len(parts) > 1)
