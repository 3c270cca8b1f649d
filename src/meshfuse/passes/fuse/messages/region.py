"""Finding the calls that one row program replaces.

A region grows backward from its *roots*: reductions over the segments of one index. It takes in
each call that works row by row, and stops at gathers and at values that other code reads too. It
also takes in a reduction by the same index whose result is only gathered back, as in a softmax.
What depends on such an *inner* reduction cannot be computed outside. If other code reads it, as a
caller may read attention weights, it becomes one more result.
"""

from dataclasses import dataclass, field

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import SegmentReduction, as_segment_reduction, is_float
from meshfuse.graph.values import Size, is_row_major, same_shape, same_size, tensor
from meshfuse.passes.fuse.messages.steps import Kind, Step, as_step, reads_only_shape


def reduction_of(node: Node, effects: Effects) -> SegmentReduction | None:
    try:
        return as_segment_reduction(node, effects)
    except Decline:  # `segment_sum` reports the reason
        return None


def reduce_alike(a: SegmentReduction, b: SegmentReduction) -> bool:
    """Whether they have the same index, batch and segments."""
    shapes = (tensor(each.node).shape[: each.dim + 1] for each in (a, b))
    return a.index is b.index and same_shape(*shapes)


@dataclass
class Region:
    roots: list[SegmentReduction]
    steps: dict[Node, Step] = field(default_factory=dict)  # in the graph's order
    on_segments: set[Node] = field(default_factory=set)  # the steps with a row for each segment
    edge_results: list[Node] = field(default_factory=list)
    surviving: set[Node] = field(default_factory=set)  # gathers and views that others still read

    @property
    def results(self) -> list[Node]:
        return [*(root.node for root in self.roots), *self.edge_results]

    @property
    def batch(self) -> tuple[Size, ...]:
        first = self.results[0]
        return tuple(tensor(first).shape[: self.steps[first].axis])

    @property
    def inputs(self) -> set[Node]:
        """The tensors that the program reads from memory."""
        return self.rows_read.union(*(step.from_memory for step in self.steps.values()))

    @property
    def rows_read(self) -> set[Node]:
        """The inputs of which a step reads its own row."""
        return {row for step in self.steps.values() for row in step.rows} - self.steps.keys()


class Finder:
    """Grows regions in one graph, and remembers what each call is while the graph is unchanged."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._steps: dict[tuple[Node, int], Step | None] = {}

    def _step(self, node: Node, axis: int, root: SegmentReduction) -> Step | None:
        if not node.op.startswith("call") or not self._effects.same_mode(node, root.node):
            return None
        if (node, axis) not in self._steps:
            self._steps[node, axis] = as_step(node, axis, self._effects)
        return self._steps[node, axis]

    def _segment_steps(
        self, node: Node, axis: int, root: SegmentReduction, cut: set[Node], depth: int = 8
    ) -> dict[Node, Step]:
        """The calls from inner reductions to `node`, such as `total + 1e-16`, if there are any."""
        if node in cut or not depth or not node.op.startswith("call"):
            return {}
        if inner := reduction_of(node, self._effects):
            fits = reduce_alike(inner, root) and inner.base is None and inner.dim == axis
            if not fits or not self._effects.same_mode(node, root.node):
                return {}
            return {node: Step(Kind.REDUCTION, axis, {inner.values: axis}, reduction=inner)}
        step = self._step(node, axis, root)
        if step is None or step.kind not in (Kind.VIEW, Kind.CALL):
            return {}
        found: dict[Node, Step] = {}
        for operand, own in step.rows.items():
            found |= self._segment_steps(operand, own, root, cut, depth - 1)
        return found and found | {node: step}

    def _grow(self, roots: list[SegmentReduction], cut: set[Node]) -> Region:
        first, region = roots[0], Region(roots)
        steps = {r.node: Step(Kind.REDUCTION, r.dim, {r.values: r.dim}, reduction=r) for r in roots}
        pending = [(root.values, root.dim) for root in roots]
        while pending:
            node, axis = pending.pop()
            if node in steps and (steps[node].axis != axis or node in region.on_segments):
                raise Decline("one tensor is read with its rows along two different axes")
            if node in steps or node in cut or not (step := self._step(node, axis, first)):
                continue
            pending += step.rows.items()
            if (gather := step.gather) and gather.index is first.index:
                sizes = tensor(gather.table).shape[axis], tensor(first.node).shape[first.dim]
                chain = self._segment_steps(gather.table, axis, first, cut)
                if chain and same_size(*sizes):
                    step = Step(Kind.GATHER, axis, {gather.table: axis}, gather=gather)
                    steps |= chain
                    region.on_segments |= chain.keys()
                    inner = (each for each in chain.values() if each.reduction)
                    pending += (operand for each in inner for operand in each.rows.items())
            steps[node] = step
        region.steps = dict(sorted(steps.items()))
        return region

    def _settle(self, region: Region) -> set[Node]:
        """Decide on each step that other code reads too, and return those that stay outside."""
        steps, inputs, cut = region.steps, region.inputs, set()
        follows_inner: set[Node] = set()
        for node, step in steps.items():
            if node in region.on_segments or not follows_inner.isdisjoint(step.rows):
                follows_inner.add(node)
        roots = {root.node for root in region.roots}
        for node, step in reversed(steps.items()):
            readers = (user for user in node.users if not reads_only_shape(user, node))
            is_read = any(user not in steps or user in region.surviving for user in readers)
            if node in roots or not (is_read or node in inputs):
                continue
            is_free = step.kind is Kind.VIEW or (step.gather and not step.rows)
            if node in inputs or node in region.on_segments:
                cut.add(node)
            elif is_free:
                region.surviving.add(node)
            elif node in follows_inner and is_float(node) and is_row_major(tensor(node)):
                region.edge_results.append(node)
            else:
                cut.add(node)
        return cut

    def region(self, roots: list[SegmentReduction]) -> Region:
        cut = {root.node for root in roots}
        while more := self._settle(region := self._grow(roots, cut)):
            cut |= more
        return region

    def shares_rows(self, a: SegmentReduction, b: SegmentReduction) -> bool:
        """Whether the two messages have a value in common, which one walk would read once."""
        cones = [self._grow([root], {a.node, b.node}).steps for root in (a, b)]
        first, second = ({o for step in cone.values() for o in step.rows} for cone in cones)
        return not first.isdisjoint(second)
