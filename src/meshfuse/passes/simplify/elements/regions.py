"""Dividing a graph into regions, each of which one kernel can compute for a block of elements.

A product's result exists only inside its block. So whatever reads it for another element, or by a
call that the kernel lacks, has to wait for the next kernel: it is one *level* higher. The same goes
for whatever waits for a collective, which leaves the levels below free to overlap the exchange.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import call_named, target_name
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.recognise.spellings import is_float
from meshfuse.graph.values import elements, example, is_tensor, tensor, tensors_in
from meshfuse.ops.concat_split import join
from meshfuse.passes import profit
from meshfuse.passes.simplify.elements.calls import (
    MAX_MATRIX_SIDE,
    Step,
    is_plain_view,
    is_product,
    read_step,
    shape_of,
)
from meshfuse.rows.elements.lazy import MAX_DIRECTIONS

MAX_OTHER_PIECES = 4  # each is a load for each field
MAX_DISTANCE = 120  # in calls from a result; recording them takes Python's stack


class Region(NamedTuple):
    elements: int
    steps: dict[Node, Step]  # what the kernel computes, in order
    products: list[Node]
    results: list[Node]


def size_of(node: Node) -> int:
    return sum(elements(part.shape) or 0 for part in tensors_in(example(node)))


def _is_long(node: Node) -> bool:
    return is_tensor(node) and max(shape_of(node), default=0) > MAX_MATRIX_SIDE


def views_behind(nodes: Iterable[Node]) -> list[Node]:
    """These, and all that they are views of."""
    return closure(nodes, lambda node: node.all_input_nodes[:1] if is_plain_view(node) else [])


def calls_of(steps: dict[Node, Step]) -> list[Node]:
    return sorted({call for node, step in steps.items() for call in (node, *step.between)})


def dying_with(results: list[Node], steps: dict[Node, Step]) -> set[Node]:
    """The calls that nothing reads once the results are replaced."""
    dying = set(results)
    for node in reversed(calls_of(steps)):
        if dying.issuperset(node.users):
            dying.add(node)
    return dying


class Finder:
    def __init__(self, editor: Editor, products: list[Node]) -> None:
        self._effects, self._products = editor.effects, set(products)
        self._step = functools.cache(self._read)
        matrices = (n for product in products for n in product.all_input_nodes if is_tensor(n))
        sides = (shape_of(each) for each in matrices if not _is_long(each))
        # How many nodes or quadrature points an element may have.
        self._widths = {side for shape in sides for side in shape if side > MAX_DIRECTIONS}
        self._levels: dict[Node, int] = defaultdict(int)
        # The calls that follow from a product of their own level, each with those of them it reads.
        self._following: dict[Node, list[Node]] = {}
        self._local: dict[Node, set[Node]] = {}  # what a call reads for its own element alone
        self._waits: dict[Node, int] = defaultdict(int)  # for collectives, one after another
        self._visit_all(editor)
        later = [(group, self._later_level(group)) for group in self._connected()]
        if floors := {node: level for group, level in later if level for node in group}:
            self._levels, self._following = defaultdict(int, floors), {}
            self._visit_all(editor)

    def _visit_all(self, editor: Editor) -> None:
        for node in editor.graph.nodes:
            self._visit(node)

    def _read(self, node: Node) -> Step | None:
        """An item of a tuple that is in memory is an operand itself.

        A product with each element's own matrix, such as its inverse mass, stays outside, and so
        does a reduction over its nodes. A thread has only one node.
        """
        tuples = [n for n in node.all_input_nodes if isinstance(example(n), tuple | list)]
        step = read_step(node, self._effects) if all(map(self._step, tuples)) else None
        if step and step.summed & self._widths and all(map(_is_long, step.inline)):
            return None
        return step

    def _is_table(self, node: Node) -> bool:
        """Whether it is a reshaped copy that is only gathered from, as an `einsum`'s result needs.

        The gather's kernel then reads the original.
        """
        if not call_named(node, "reshape", "flatten", "ravel") or is_plain_view(node):
            return False
        return all((step := self._step(user)) and node in step.moved for user in node.users)

    def _goes_with(self, source: Node, node: Node) -> bool:
        """A kernel stops at the end of a `no_grad`, and before a call that starts a gradient."""
        if source not in self._following:
            return True
        needs = [any(t.requires_grad for t in tensors_in(example(n))) for n in (source, node)]
        return self._effects.same_mode(source, node) and needs[0] == needs[1]

    def _visit(self, node: Node) -> None:
        sources, levels = node.all_input_nodes, self._levels
        near = [source for source in sources if source in self._following]
        step = self._step(node) if near or node in self._products else None
        local = set(step.inline) - {*step.moved, *step.stored} if step else set()
        local = set() if local and self._is_table(node) else local
        local = {each for each in local if self._goes_with(each, node)}
        if step and call_named(node, "cat"):  # of several sets of elements, if it makes them more
            local = {each for each in local if max(shape_of(each)) == max(shape_of(node))}
        if step and step.between:  # the chain's other pieces are its operands too
            near = [source for source in (*step.inline, *step.stored) if source in self._following]
            sources = [*step.inline, *step.stored]
        level = max(
            (levels[each] + (each in near and each not in local) for each in sources), default=0
        )
        is_wait = target_name(node).startswith("wait_tensor")
        self._waits[node] = is_wait + max((self._waits[each] for each in sources), default=0)
        levels[node] = level = max(level + is_wait, levels[node])
        self._local[node] = local
        near = [source for source in near if levels[source] == level]
        if step and (near or node in self._products):
            self._following[node] = near

    def _later_level(self, group: set[Node]) -> int | None:
        """Work that only a later kernel reads joins that kernel, unless it overlaps an exchange.

        The volume terms do so where the faces' fluxes have products, and so a kernel, of their own.
        """
        reads = [(node, user) for node in group for user in node.users if user not in group]
        for node, user in reads:
            if not (node in self._local[user] and is_tensor(node) and is_tensor(user)):
                return None
            counts = {max(shape_of(each), default=0) for each in (node, user)}
            if len(counts) > 1 or self._waits[node] != self._waits[user]:
                return None
        levels = {self._levels[user] for _, user in reads}
        return levels.pop() if len(levels) == 1 else None

    def _is_needed(self, node: Node, group: set[Node]) -> bool:
        """Whether it has to be in memory. A view that others read stays a view."""
        return any(
            user not in group or (is_plain_view(user) and self._is_needed(user, group))
            for user in node.users
        )

    def _results(self, group: set[Node]) -> list[Node]:
        return sorted(n for n in group if not is_plain_view(n) and self._is_needed(n, group))

    def _trimmed(self, group: set[Node]) -> set[Node]:
        """Without the last calls, where the kernel would write more with them than without."""
        for node in sorted(group - self._products, reverse=True):
            if group.isdisjoint(node.users):
                added = [n for n in self._following[node] if not self._is_needed(n, group)]
                is_smaller = sum(map(size_of, added)) < size_of(node)
                if is_plain_view(node) or is_smaller or not tensor(node).is_floating_point():
                    group.remove(node)
        return group

    def _connected(self) -> Iterator[set[Node]]:
        def neighbours(node: Node) -> list[Node]:
            readers = (user for user in node.users if node in self._following.get(user, ()))
            return [*self._following[node], *readers]

        seen: set[Node] = set()
        for product in sorted(self._products & self._following.keys()):
            if product not in seen:
                seen |= (group := set(closure([product], neighbours)))
                yield group

    def groups(self) -> list[tuple[int, set[Node]]]:
        """Each with its number of elements. The last level is first, so no edit outdates another.

        Fields in separate arrays have separate products, which one kernel should take together.
        """
        groups: dict[tuple[int, int, object], set[Node]] = defaultdict(set)
        for group in map(self._trimmed, self._connected()):
            if results := self._results(group):
                last = results[-1]
                kind = tensor(last).dtype, tensor(last).device, self._effects.mode(last)
                groups[self._levels[last], max(shape_of(last), default=0), kind] |= group
        return [(key[1], groups[key]) for key in sorted(groups, key=lambda key: -key[0])]

    def feeding(self, kernel: Node, elements: int, most: int) -> list[tuple[int, set[Node]]]:
        """What is computed for a kernel on up to `most` smaller sets than its elements."""
        groups: dict[tuple[int, object], set[Node]] = defaultdict(set)
        pieces = closure(kernel.all_input_nodes, lambda n: n.all_input_nodes * (n.target is join))
        for node in sorted({*map(self._base, pieces)} - self._following.keys()):
            if is_float(node) and not is_plain_view(node) and self._step(node):
                kind = tensor(node).dtype, tensor(node).device, self._effects.mode(node)
                groups[max(shape_of(node), default=1), kind].add(node)
        found = [(count, group) for (count, _), group in groups.items() if 1 < count < elements]
        joined = (len(node.all_input_nodes) for node in pieces if node.target is join)
        return found if max([len(found), *joined]) <= most else []

    def _base(self, node: Node) -> Node:
        while is_plain_view(node) and (step := self._step(node)):
            node = step.inline[0]
        return node

    def _left_in_memory(self, table: Node, reads: int) -> list[Node]:
        """A table is computed where it is gathered only if that repeats no work.

        A thread computes all pieces of a `cat`, whichever it needs. So only one of them may be
        inline, if it is most of the table: the flux of the interior faces among the boundaries'.
        """
        base = self._base(table)
        is_alone = all(len(node.users) == 1 for node in views_behind([table]) if node >= base)
        if not is_alone or reads > 1.25 * size_of(table):
            return [base]
        if not call_named(base, "cat") or not (step := self._step(base)):
            return []
        *others, main = sorted(step.inline, key=size_of)
        if len(others) > MAX_OTHER_PIECES or 2 * size_of(main) < size_of(base):
            return [base]
        return [*map(self._base, others), *self._left_in_memory(main, 0)]

    def _grown(self, group: set[Node], stored: set[Node], count: int) -> dict[Node, Step]:
        """From the last call to the first, so that a call's readers have all had their say."""
        steps, stored, distances = {}, set(stored), dict.fromkeys(group, 0)
        pending, least = sorted(group), 0 if group.isdisjoint(self._products) else count
        while pending:
            if (node := pending.pop()) not in group and not is_plain_view(node):
                is_small = bool(node.all_input_nodes) and size_of(node) < least
                is_small &= not call_named(node, "add", "sub", "mul")  # cheaper than a launch
                if node in self._following or is_small or distances[node] > MAX_DISTANCE:
                    continue
            if node in stored or (step := self._step(node)) is None:
                continue
            steps[node] = step
            for table in () if step.stored else step.moved:  # a scatter has chosen already
                stored.update(self._left_in_memory(table, size_of(node)))
            for source in step.inline:
                if source not in distances:
                    bisect.insort(pending, source)
                distances[source] = max(distances.get(source, 0), distances[node] + 1)
        return dict(reversed(steps.items()))

    def _costly(self, steps: dict[Node, Step], group: set[Node]) -> set[Node]:
        """Long work that others need too, as a mixture's temperature, is not done a second time."""
        depths: dict[Node, int] = {}
        for node, step in steps.items():
            own = not is_plain_view(node)
            depths[node] = own + max((depths.get(each, 0) for each in step.inline), default=0)
        dying = dying_with(self._results(group), steps)
        shared = (n for n in steps if n not in dying and n not in group and not is_plain_view(n))
        return {node for node in shared if depths[node] > profit.ELEMENTS_MAX_REPEATED_DEPTH}

    def region(self, count: int, group: set[Node]) -> Region:
        group = {node for node in group if not internals.is_erased(node)}
        steps = self._grown(group, set(), count)
        if costly := self._costly(steps, group):
            steps = self._grown(group, costly, count)
        products = sorted(n for n in group if is_tensor(n) and is_product(n, self._effects))
        return Region(count, steps, products, self._results(group))
