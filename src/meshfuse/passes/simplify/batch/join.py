"""batch: subgraphs that do the same to different numbers of rows are computed once.

    y1 = f(x1, n1);  y2 = f(x2, n2);  ...   ->   y1, y2, ... = cut(f(join(x1, ...), join(n1, ...)))

Every call in f must keep the rows apart (see `graph.rowwise`). Where the subgraphs differ, their
results so far are joined. A subgraph that waits for a collective is never joined with one that does
not. Near miss: `x - x.mean(0)`, which mixes the rows.
"""

import gc
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, source_nodes
from meshfuse.graph.motion import make_room
from meshfuse.graph.rowwise import EXPANSIONS, RESHAPES, unbound
from meshfuse.graph.values import Size, elements, fixed_size, is_row_major, is_view, tensor
from meshfuse.ops.axes import memory_order
from meshfuse.ops.concat_split import cut, join
from meshfuse.passes import profit
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.batch.grow_from_results import Region, Step, Structure
from meshfuse.passes.simplify.batch.whole_subgraphs import Part, find_whole_subgraphs

MIN_WHOLE_SUBGRAPH_RESULTS = 4  # with fewer, the search from each result finds them


def _bytes(node: Node) -> int:
    return (elements(tensor(node).shape) or 0) * tensor(node).element_size()


def _is_new(node: Node) -> bool:
    """Whether a piece of the joined result can stand for `node`."""
    return bool(node.users) and not is_view(node)


def _memory_order(node: Node) -> tuple[int, ...]:
    value = tensor(node)
    return tuple(range(value.ndim) if is_row_major(value) else memory_order(value))


def _without_large(roots: list[Node]) -> list[Node]:
    kept = sorted(roots, key=_bytes)
    total = sum(map(_bytes, kept))
    while kept and (largest := _bytes(kept[-1])) >= profit.BATCH_LARGE_BYTES:
        if len(kept) >= profit.BATCH_MANY and 2 * largest <= total:
            break
        total -= _bytes(kept.pop())
    return sorted(kept)


class Batches:
    """The search of `batch`. It is offered calls from last to first, to meet results first."""

    def __init__(self, context: Context) -> None:
        self.context, self.editor = context, context.editor
        self.structure = Structure(list(self.editor.graph.nodes), self.editor.effects)
        self.settled: set[Node] = set()
        self.joined: dict[Step, Node] = {}
        self.sizes: dict[Step, int] = {}  # calls behind each step that has been computed
        self.grown: dict[Step, Region | None] = {}  # since the graph was last edited

    def _families(self, node: Node) -> Iterable[tuple[list[Node], int]]:
        """The alike calls, divided by shape, each with the axis along which its members differ."""
        alike = [n for n in self.structure.alike(node) if n not in self.settled and _is_new(n)]
        self.settled.update(self.structure.alike(node))
        options: dict[Hashable, list[Node]] = defaultdict(list)
        for root in alike:
            shape, order = self.structure.shape(root), _memory_order(root)
            for axis in range(len(shape)):
                options[axis, shape[:axis], shape[axis + 1 :], order].append(root)

        def merit(option: tuple[Any, list[Node]]) -> tuple[int, int]:
            (axis, *_), roots = option
            return len(roots), elements([tensor(roots[0]).shape[axis]]) or 0

        taken: set[Node] = set()
        for key, roots in sorted(options.items(), key=merit, reverse=True):
            if len(roots := [root for root in roots if root not in taken]) > 1:
                axis = key[0]  # type: ignore[index]
                trial = self._grow(roots[-2:], axis)
                if trial and self._is_substantial(trial):
                    taken.update(roots)
                    yield roots, axis

    def _grow(self, roots: Sequence[Node], axis: int) -> Region | None:
        if (root := Step(tuple(roots), axis)) not in self.grown:
            self.grown[root] = self.structure.grow(
                roots, axis, lambda step: self._known(step, roots[0]) is not None
            )
        return self.grown[root]

    def _known(self, step: Step, root: Node) -> Node | None:
        """The joined value that an earlier region made for `step`, if it is valid at `root`."""
        node, effects = self.joined.get(step), self.editor.effects
        if node is None or internals.is_erased(node) or not effects.same_mode(node, root):
            return None
        return node if effects.never_written(*step.nodes) else None

    def _calls(self, region: Region) -> int:
        known = (self.sizes.get(step, 0) for step in region.inputs)
        return len(region.computed) + max(known, default=0)

    def _is_substantial(self, region: Region) -> bool:
        """Whether `region` has enough calls to repay the join that each of its inputs needs.

        Two residual streams, for example, have an input for each call, and do not.
        """
        least = 2 if self.context.settings.force else profit.BATCH_MIN_CALLS
        return self._calls(region) - (len(region.inputs) - 1) >= least

    def offer(self, node: Node) -> None:
        if node in self.settled or len(self.structure.alike(node)) < 2:
            return
        regions = []
        for family, axis in list(self._families(node)):
            pending = self.structure.generations(family)
            while pending:
                roots = [root for root in pending.pop() if root.users]
                if len(roots) < 2 or (region := self._grow(roots, axis)) is None:
                    continue
                if region.disagreement:
                    pending += self._divide(region, region.disagreement)
                    continue
                regions.append(region)
                try:
                    what = self._batch(region)
                except Decline as reason:
                    self.context.record.decline("batch", roots[0], str(reason))
                else:
                    if what:
                        self.context.record.apply("batch", roots[0], what)
        for region in regions:
            self._settle(region)

    def offer_whole_subgraphs(self) -> bool:
        """Join the subgraphs that have many results, each as a whole. True if there were any."""
        is_changed = False
        for parts in find_whole_subgraphs(
            list(self.editor.graph.nodes), self.structure, MIN_WHOLE_SUBGRAPH_RESULTS
        ):
            ends = {next(reversed(part.calls)): part for part in parts}
            kept = list(ends) if self.context.settings.force else _without_large(list(ends))
            if len(kept) > 1 and (what := self._batch_whole_subgraphs([ends[end] for end in kept])):
                self.context.record.apply("batch", kept[0], what)
                is_changed = True
        return is_changed

    def _batch_whole_subgraphs(self, parts: list[Part]) -> str | None:
        rows, results = list(zip(*(part.calls for part in parts), strict=True)), parts[0].results()
        results = results.union(*(part.results() for part in parts))
        is_worthwhile = len(rows) - len(parts[0].inputs()) - len(results) >= profit.BATCH_MIN_CALLS
        if not self.context.settings.force and not (
            is_worthwhile and (len(parts) - 1) * len(rows) >= profit.BATCH_MIN_EQUAL_SAVED
        ):
            return None
        done = 0
        for at in sorted(results, reverse=True):  # an earlier one is then often joined already
            if not all(map(_is_new, roots := rows[at])) or len(set(map(_memory_order, roots))) > 1:
                continue
            try:
                if (region := self._grow(roots, 0)) and (
                    region.computed or region.root in self.sizes
                ):
                    self._rewrite(region)
                    done += 1
            except Decline as reason:
                self.context.record.decline("batch", roots[0], str(reason))
        what = f"computed {len(parts)} subgraphs of {len(rows)} calls and {done} results as one"
        return what if done else None

    def _divide(self, region: Region, disagreement: Step) -> list[list[Node]]:
        parts = defaultdict(list)
        for root, node in zip(region.root.nodes, disagreement.nodes, strict=True):
            parts[self.structure.kind(node)].append(root)
        if len(parts) == len(region.root.nodes):
            self.context.record.decline("batch", disagreement.nodes[0], "a constant differs")
            self._settle(region)
        return list(parts.values())

    def _settle(self, region: Region) -> None:
        """Start no further search from the calls that serve only `region`."""
        inside = set(region.nodes())
        self.settled.update(n for n in inside if n.users and inside.issuperset(n.users))

    def _batch(self, found: Region) -> str | None:
        roots, axis = list(found.root.nodes), found.root.axis
        calls = self._calls(found)
        is_equal = len({self.structure.shape(root) for root in roots}) == 1
        if not self._is_substantial(found) or (
            is_equal
            and (
                len(roots) < profit.BATCH_MIN_EQUAL_SUBGRAPHS
                or calls < profit.BATCH_MIN_EQUAL_CALLS
            )
        ):
            return None
        region: Region | None = found
        if not self.context.settings.force and (small := _without_large(roots)) != roots:
            roots, region = small, self._grow(small, axis) if len(small) > 1 else None
        if region is None:
            raise Decline("they are few and large, so joining them would cost more than it saves")
        saved = (len(roots) - 1) * (calls := self._calls(region))
        self.context.require_gain(
            saved >= (profit.BATCH_MIN_EQUAL_SAVED if is_equal else profit.BATCH_MIN_SAVED),
            f"it would save only {saved} calls",
        )
        self._rewrite(region)
        return f"computed {len(roots)} subgraphs of {calls} calls as one"

    def _rewrite(self, region: Region) -> None:
        editor, roots, axis = self.editor, region.root.nodes, region.root.axis
        shared = [
            n for operands in region.computed.values() for n in operands if isinstance(n, Node)
        ]
        ready = {step: node for step in region.inputs if (node := self._known(step, roots[0]))}
        pieces = [n for step in region.inputs if step not in ready for n in step.nodes]
        sizes = [editor.locate(tensor(root).shape[axis]) for root in roots]
        shapes = {
            step: self._shape_sources(step, region.lead)
            for step in region.computed
            if self.structure.call(step.nodes[region.lead]).name in RESHAPES + EXPANSIONS
        }
        measured = source_nodes([*sizes, *(size for shape in shapes.values() for size in shape)])
        needed = [*shared, *pieces, *ready.values(), *measured]
        anchor = make_room(editor, [*region.nodes(), *roots], needed, roots)
        self.grown.clear()

        length = _joined_length(region.root)
        for step in region.inputs:
            if step not in ready:
                like = _example(step, region.lead, length)
                self.joined[step] = _emit(
                    editor, anchor, roots[0], join, ([*step.nodes], step.axis), like
                )
        for count, (step, operands) in enumerate(region.computed.items(), 1):
            values = [each if isinstance(each, Node) else self.joined[each] for each in operands]
            shape = editor.emit_sizes(anchor, shapes[step]) if step in shapes else None
            model, like = step.nodes[region.lead], _example(step, region.lead, length)
            self.joined[step] = self._emit_call(model, values, shape, like, anchor)
            self.sizes[step] = count
        results = self._emit_pieces(region, editor.emit_sizes(anchor, sizes), anchor)
        editor.replace(*zip(roots, results, strict=True))

    def _emit_pieces(self, region: Region, lengths: list[Any], anchor: Node) -> list[Node]:
        """Cut the joined result into pieces, each with the strides of the result it replaces."""
        editor, roots, whole = self.editor, region.root.nodes, self.joined[region.root]
        order, values = _memory_order(roots[0]), [tensor(root) for root in roots]
        if is_permuted := list(order) != sorted(order):
            whole = editor.emit(anchor, "permute", whole, order)
            values = [internals.example_like(v, [v.shape[at] for at in order]) for v in values]
        arguments = whole, lengths, order.index(region.root.axis)
        pieces = editor.emit_items(anchor, _emit(editor, anchor, roots[0], cut, arguments, values))
        back = [order.index(axis) for axis in range(len(order))]
        return [editor.emit(anchor, "permute", p, back) for p in pieces] if is_permuted else pieces

    def _shape_sources(self, step: Step, lead: int) -> list[Any]:
        shape = tensor(step.nodes[lead]).shape
        return [
            -1 if at == step.axis else self.editor.locate(size) for at, size in enumerate(shape)
        ]

    def _emit_call(
        self, model: Node, values: list[Node], shape: Any, like: torch.Tensor, anchor: Node
    ) -> Node:
        remaining = iter(values)
        target: Any = model.target
        keywords: Any = {}
        if shape is not None:  # not `view`: the joined tensor has strides of its own
            target = "reshape" if self.structure.call(model).name in RESHAPES else "expand"
            arguments: Any = (values[0], shape)
        elif selection := unbound(model):
            target, arguments = "select", (values[0], *selection[1:])
        else:
            arguments, keywords = map_arg((model.args, model.kwargs), lambda _: next(remaining))
        node = _emit(self.editor, anchor, model, target, arguments, like)
        if keywords:
            node.kwargs = keywords
        return node


def _joined_length(step: Step) -> Size:
    lengths = [tensor(node).shape[step.axis] for node in step.nodes]
    is_fixed = None not in map(fixed_size, lengths)
    return sum(lengths) if is_fixed else torch.sym_sum(lengths)


def _example(step: Step, lead: int, length: Size) -> torch.Tensor:
    shape: list[Any] = list(tensor(step.nodes[lead]).shape)
    shape[step.axis] = length
    return internals.example_like(tensor(step.nodes[lead]), shape)


def _emit(
    editor: Editor, anchor: Node, model: Node, target: Any, arguments: Any, like: Any
) -> Node:
    node = editor.emit(anchor, target, *arguments, like=like)
    node.meta["stack_trace"] = model.meta.get("stack_trace")
    return node


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. The search frees nothing, so collections only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def batch_whole_subgraphs(context: Context) -> None:
    """The first step of `batch` alone, which never joins one field with another."""
    batches = Batches(context)
    with context.editor.separate_outputs():
        batches.offer_whole_subgraphs()


@_collector_paused()
def batch(context: Context) -> None:
    batches = Batches(context)
    with context.editor.separate_outputs():
        if batches.offer_whole_subgraphs():
            batches = Batches(context)
        for node in reversed(list(context.editor.nodes())):
            if not internals.is_erased(node):
                batches.offer(node)
