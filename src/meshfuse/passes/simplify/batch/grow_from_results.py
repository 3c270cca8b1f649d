"""Finding subgraphs that do the same work on different numbers of rows.

The search starts from calls that look alike, and walks back through all their subgraphs together,
for as long as they make the same call and that call keeps the rows apart.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from meshfuse import internals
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


@dataclass(slots=True)
class _Facts:
    call: Call
    kind: int  # the operation, the result's type and the mode
    waits: int
    outlines: tuple[int, ...]  # with 0, 1, ... levels of operands
    operands: list[Node]  # before any edit of the graph


class _Value(NamedTuple):
    shape: tuple[Hashable, ...]  # equal only where the sizes are equal in every call
    type: Hashable


def _value(node: Node) -> _Value | None:
    if not is_tensor(node):
        return None
    value = tensor(node)
    shape = [size if type(size) is int else fixed_size(size) or str(size) for size in value.shape]
    return _Value(tuple(shape), (value.dtype, value.device, value.requires_grad))


@dataclass
class Region:
    root: Step
    lead: int  # which subgraph stands for all: one with more than one row
    lengths: list[Hashable]  # of the subgraphs, the same at every step
    # What is computed, operands first. An operand is a step, or a node that all subgraphs share.
    computed: dict[Step, list[Step | Node]] = field(default_factory=dict)
    inputs: list[Step] = field(default_factory=list)
    # A step at which the subgraphs make the same call with different constants.
    disagreement: Step | None = None

    def nodes(self) -> Iterable[Node]:
        return (node for step in self.computed for node in step.nodes)


def _reads_values(user: Node, node: Node) -> bool:
    """Whether `user` reads the elements of `node`. `x.expand_as(node)` reads only its shape."""
    return user.all_input_nodes[0] is node or not call_named(user, *_LIKE_ANOTHER)


def _requires_grad(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    return any(part.requires_grad for part in tensors_in(value))


def _trained(nodes: Sequence[Node], effects: Effects) -> set[Node]:
    """The nodes that may get a gradient.

    They are never joined with other nodes, which would then get a gradient of zeros instead of
    None.
    """
    found: set[Node] = set()
    for node in reversed(nodes):
        if _requires_grad(example(node)):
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
        self._value = functools.cache(_value)
        self._facts: dict[Node, _Facts] = {}
        self._outlines: dict[Hashable, tuple[int, ...]] = {}  # by kind and operands' outlines
        self._alike: dict[Hashable, list[Node]] = defaultdict(list)
        self._depths: dict[Node, int] = {}
        self._trained = _trained(nodes, effects)
        depths = self._depths
        waited: dict[Node, int] = {}  # collectives on the longest path to each node
        is_collective = functools.cache(internals.is_collective)
        for node in nodes:
            depth = waits = 0
            for source in node.all_input_nodes:
                depth, waits = max(depth, depths[source]), max(waits, waited[source])
            depths[node], waited[node] = depth + 1, waits + is_collective(node.target)
            call = as_call(node) if effects.is_removable(node) else None
            if call and not call.in_place and not effects.is_overwritten(node):
                self._add(call, waited[node])

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _add(self, call: Call, waits: int) -> None:
        node = call.node
        if (value := self._value(node)) is None:
            return
        result, operands = (value.type, len(value.shape)), operands_of(call)
        kind = self._number((operation(call), result, self._effects.mode(node)))
        known = [facts and facts.outlines for facts in map(self._facts.get, operands)]
        if (outlines := self._outlines.get(key := (kind, *known))) is None:
            levels = [[each and each[level] for each in known] for level in range(_LOOK_BACK)]
            outlines = self._outlines[key] = kind, *[self._number((kind, *at)) for at in levels]
        self._facts[node] = _Facts(call, kind, waits, outlines, operands)
        self._alike[self._family(node)].append(node)

    def _family(self, node: Node) -> Hashable:
        facts = self._facts[node]
        return facts.outlines[-1], facts.waits, node in self._trained

    def shape(self, node: Node) -> tuple[Hashable, ...]:
        """Equal only where the sizes are equal in every call. Empty for what is no tensor."""
        return value.shape if (value := self._value(node)) else ()

    def call(self, node: Node) -> Call:
        return self._facts[node].call

    def kind(self, node: Node) -> int:
        return self._facts[node].kind

    def alike(self, node: Node) -> list[Node]:
        """The calls that end subgraphs like `node`'s, and wait for as many collectives."""
        return self._alike[self._family(node)] if node in self._facts else []

    def role(self, node: Node) -> Hashable:
        """What a call shares with its counterpart in a subgraph of another length."""
        facts, rest = self._facts[node], self.shape(node)[1:]
        return facts.kind, facts.waits, self._depths[node], node in self._trained, rest

    def along_first_axis(self, node: Node) -> list[tuple[Node, bool]]:
        """If the call keeps that axis apart and first: its operands, and which of them have it."""
        if node not in self._facts or not (shape := self.shape(node)):
            return []
        call, operands = self._facts[node].call, self._facts[node].operands
        if is_pointwise(call.name):  # a single row is not taken for a broadcast
            shapes = map(self.shape, operands)
            have = [len(own) == len(shape) and own[0] == shape[0] for own in shapes]
        else:
            axes = operand_axes(call, operands, 0, self._effects) or []
            have = [axis == 0 for axis in axes] if not any(axes) else []
        return list(zip(operands, have, strict=True)) if any(have) else []

    def passes_on(self, reader: Node, source: Node) -> bool:
        """Whether the first axis of `source` is an axis that `reader` keeps apart."""
        if reader not in self._facts:
            return False
        call, operands = self._facts[reader].call, self._facts[reader].operands
        return any(
            (source, 0) in zip(operands, axes, strict=True)
            for axis in range(tensor(reader).ndim)
            if (axes := operand_axes(call, operands, axis, self._effects))
        )

    def _can_join(self, nodes: Sequence[Node], axis: int, lengths: Sequence[Hashable]) -> bool:
        """Whether `nodes` have these `lengths` along `axis`, and are otherwise alike."""
        if (model := self._value(nodes[0])) is None or len(model.shape) <= axis:
            return False
        before, after = model.shape[:axis], model.shape[axis + 1 :]
        wanted = [((*before, length, *after), model.type) for length in lengths]
        return wanted == list(map(self._value, nodes))

    def _operands(self, step: Step, region: Region) -> list[Step | Node] | None:
        """The operands of the joined `step`, or None if the subgraphs cannot take it together."""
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
        operands: list[Step | Node] = []
        for axis, nodes in zip(axes, zip(*rows, strict=True), strict=True):
            is_shared, model = len(set(nodes)) == 1, nodes[region.lead]
            if is_shared != (axis is None):
                return None
            if axis is not None and not self._can_join(nodes, axis, region.lengths):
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
        exact = [self.shape(root)[axis] for root in roots]
        region = Region(Step(tuple(roots), axis), lengths.index(longest), exact)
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
