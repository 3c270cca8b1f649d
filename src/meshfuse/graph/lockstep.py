"""Finding subgraphs that do the same to different numbers of rows, by walking back through all of
them in step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from meshfuse import torch_internals
from meshfuse.graph.calls import Call, as_call, call_named
from meshfuse.graph.effects import Effects
from meshfuse.graph.rowwise import is_pointwise, operand_axes, operands_of, operation
from meshfuse.graph.values import elements, example, fixed_size, is_tensor, tensor, tensors_in

_LOOK_BACK = 2  # levels of operands in which the last calls of alike subgraphs must agree
_LIKE_ANOTHER = ("expand_as", "view_as", "reshape_as", "type_as", "to")


class Step(NamedTuple):
    """One node of each subgraph, and the axis along which they would be joined."""

    nodes: tuple[Node, ...]
    axis: int


class _Facts(NamedTuple):
    call: Call
    kind: int  # the operation, the result's type and the mode
    waits: int


@dataclass
class Region:
    root: Step
    lead: int  # which subgraph stands for all: one with more than one row
    # What is computed, operands first. An operand is a step, or a node that all subgraphs share.
    computed: dict[Step, list[Step | Node]] = field(default_factory=dict)
    inputs: list[Step] = field(default_factory=list)
    # A step at which the subgraphs make the same call with different constants.
    disagreement: Step | None = None

    def nodes(self) -> Iterable[Node]:
        return (node for step in self.computed for node in step.nodes)


def _reads_values(user: Node, node: Node) -> bool:
    """`x.expand_as(node)` does not."""
    return user.all_input_nodes[0] is node or not call_named(user, *_LIKE_ANOTHER)


def _trained(nodes: Sequence[Node], effects: Effects) -> set[Node]:
    """Those that may get a gradient. Joined with them, others would get zeros in place of none."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if any(value.requires_grad for value in tensors_in(example(node))):
            needed = (
                user for user in node.users if user in found or not effects.is_removable(user)
            )
            if any(_reads_values(user, node) for user in needed):
                found.add(node)
    return found


class Structure:
    """What a graph's pure calls look like, whatever their sizes."""

    def __init__(self, nodes: Sequence[Node], effects: Effects) -> None:
        self._effects = effects
        self._numbers: dict[Hashable, int] = {}
        self._shapes: dict[Node, tuple[Hashable, ...]] = {}
        self._facts: dict[Node, _Facts] = {}
        self._outlines: dict[Node, tuple[int, ...]] = {}  # with 0, 1, ... levels of operands
        self._alike: dict[Hashable, list[Node]] = defaultdict(list)
        waits: dict[Node, int] = {}  # collectives on the longest path to each node
        self._depths: dict[Node, int] = {}
        self._trained = _trained(nodes, effects)
        for node in nodes:
            sources = node.all_input_nodes
            self._depths[node] = 1 + max([self._depths[source] for source in sources], default=0)
            before = max([waits[source] for source in sources], default=0)
            waits[node] = before + torch_internals.is_collective(node.target)
            call = as_call(node) if effects.is_removable(node) and is_tensor(node) else None
            if call and not call.in_place and not effects.is_overwritten(node):
                self._add(call, waits[node])

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _add(self, call: Call, waits: int) -> None:
        node, value = call.node, tensor(call.node)
        result = value.dtype, value.device, value.ndim, value.requires_grad
        kind = self._number((operation(call), result, self._effects.mode(node)))
        self._facts[node] = _Facts(call, kind, waits)
        known = [self._outlines.get(operand) for operand in operands_of(call)]
        outlines = [kind]
        for level in range(_LOOK_BACK):
            outlines.append(self._number((kind, *[each and each[level] for each in known])))
        self._outlines[node] = tuple(outlines)
        self._alike[self._family(node)].append(node)

    def _family(self, node: Node) -> Hashable:
        return self._outlines[node][-1], self._facts[node].waits, node in self._trained

    def _is_tensor(self, node: Node) -> bool:
        return node in self._facts or is_tensor(node)

    def shape(self, node: Node) -> tuple[Hashable, ...]:
        """Equal only where the sizes are equal in every call."""
        if node not in self._shapes:
            self._shapes[node] = tuple(
                size if type(size) is int else fixed_size(size) or str(size)
                for size in tensor(node).shape
            )
        return self._shapes[node]

    def call(self, node: Node) -> Call:
        return self._facts[node].call

    def kind(self, node: Node) -> int:
        return self._facts[node].kind

    def alike(self, node: Node) -> list[Node]:
        """The calls that end subgraphs like `node`'s, and wait for as many collectives."""
        return self._alike[self._family(node)] if node in self._facts else []

    def role(self, node: Node) -> Hashable:
        """What a call shares with its counterpart in a subgraph of another length."""
        _, kind, waits = self._facts[node]
        return kind, waits, self._depths[node], node in self._trained, self.shape(node)[1:]

    def along_first_axis(self, node: Node) -> list[tuple[Node, bool]] | None:
        """If the call keeps that axis apart and first: its operands, and which of them have it."""
        if node not in self._facts or not (shape := self.shape(node)):
            return None
        call = self._facts[node].call
        operands = operands_of(call)
        if is_pointwise(call.name):  # a single row is not taken for a broadcast
            shapes = [self.shape(each) if self._is_tensor(each) else () for each in operands]
            have = [len(own) == len(shape) and own[0] == shape[0] for own in shapes]
        else:
            axes = operand_axes(call, operands, 0, self._effects) or []
            have = [axis == 0 for axis in axes] if not any(axes) else []
        return list(zip(operands, have, strict=True)) if any(have) else None

    def passes_on(self, reader: Node, source: Node) -> bool:
        """Whether the first axis of `source` is an axis that `reader` keeps apart."""
        if reader not in self._facts:
            return False
        call = self._facts[reader].call
        operands = operands_of(call)
        return any(
            (source, 0) in zip(operands, axes, strict=True)
            for axis in range(tensor(reader).ndim)
            if (axes := operand_axes(call, operands, axis, self._effects))
        )

    def _can_join(self, nodes: Sequence[Node], axis: int, lengths: Sequence[Hashable]) -> bool:
        """Whether `nodes` have these `lengths` along `axis`, and are otherwise alike."""
        types = set()
        for node, length in zip(nodes, lengths, strict=True):
            if not self._is_tensor(node):
                return False
            value, shape = tensor(node), self.shape(node)
            if shape[axis : axis + 1] != (length,):
                return False
            others = shape[:axis] + shape[axis + 1 :]
            types.add((others, value.dtype, value.requires_grad, value.device))
        return len(types) == 1

    def _operands(self, step: Step, region: Region) -> list[Step | Node] | None:
        """None if the step cannot be computed for all subgraphs at once."""
        facts = [fact for node in step.nodes if (fact := self._facts.get(node))]
        if len(facts) < len(step.nodes) or len({fact.waits for fact in facts}) > 1:
            return None
        lead, rows = facts[region.lead], [operands_of(fact.call) for fact in facts]
        axes = operand_axes(lead.call, rows[region.lead], step.axis, self._effects)
        if axes is None or all(axis is None for axis in axes):
            return None
        if any(fact.kind != lead.kind for fact in facts):
            if len({fact.call.name for fact in facts}) == len(set(map(len, rows))) == 1:
                region.disagreement = region.disagreement or step
            return None
        lengths = [self.shape(node)[step.axis] for node in step.nodes]
        operands: list[Step | Node] = []
        for axis, nodes in zip(axes, zip(*rows, strict=True), strict=True):
            is_shared, model = len(set(nodes)) == 1, nodes[region.lead]
            if is_shared != (axis is None):
                return None
            if axis is not None and not self._can_join(nodes, axis, lengths):
                return None
            operands.append(model if axis is None else Step(nodes, axis))
        return operands

    def grow(
        self, roots: Sequence[Node], axis: int, is_ready: Callable[[Step], bool]
    ) -> Region | None:
        """As far back from `roots` as the subgraphs agree, or until a step that `is_ready`."""
        lengths = [elements([tensor(root).shape[axis]]) for root in roots]
        if None in lengths or (longest := max(length or 0 for length in lengths)) < 2:
            return None
        region = Region(Step(tuple(roots), axis), lengths.index(longest))
        seen: dict[Step, list[Step | Node] | None] = {}
        pending = [(region.root, False)]
        while pending:
            step, is_done = pending.pop()
            if is_done:
                region.computed[step] = seen[step] or []
            elif step not in seen:
                operands = seen[step] = None if is_ready(step) else self._operands(step, region)
                if operands is None:
                    region.inputs.append(step)
                else:
                    pending.append((step, True))
                    pending += [(each, False) for each in operands if isinstance(each, Step)]
        return region

    def generations(self, members: Sequence[Node]) -> list[list[Node]]:
        """`members`, divided into sets in which none depended on another when the search began."""
        depths, wanted = self._depths, set(members)
        least, between = min(depths[member] for member in members), set(members)
        pending = list(members)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in between and depths.get(source, -1) >= least:
                    between.add(source)
                    pending.append(source)
        behind: dict[Node, int] = {}
        for node in sorted(between, key=depths.__getitem__):
            before = max([behind.get(source, 0) for source in node.all_input_nodes], default=0)
            behind[node] = before + (node in wanted)
        sets: dict[int, list[Node]] = defaultdict(list)
        for member in sorted(members):
            sets[behind[member]].append(member)
        return list(sets.values())
