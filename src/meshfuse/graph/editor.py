"""Safe edits to one graph: where a fused call may stand, and how it replaces what it fuses."""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.decisions import Decline, source_line
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import Gather, Linear
from meshfuse.graph.values import Size, example, fixed_size, is_tensor, tensor, tensors_in
from meshfuse.ops.copies import snapshot
from meshfuse.ops.views import columns

# A size as the graph can get at it: a number, a node that holds it, or an axis of a tensor.
SizeSource = int | Node | tuple[Node, int]


def source_nodes(sizes: Iterable[SizeSource]) -> list[Node]:
    return [s[0] if isinstance(s, tuple) else s for s in sizes if not isinstance(s, int)]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


class Editor:
    def __init__(self, module: GraphModule, *, checkpointed: bool) -> None:
        self.checkpointed = checkpointed  # then backward recomputes, and the mode is the call's
        self.graph = module.graph
        self.effects = Effects(module, None if checkpointed else torch.is_grad_enabled())

    def nodes(self, *, last_first: bool = False) -> Iterable[Node]:
        """The calls in order, less those under `torch.func` and those erased on the way."""
        for node in list(self.graph.nodes)[:: -1 if last_first else 1]:
            is_call = node.op.startswith("call") and node not in self.effects.transformed
            if is_call and not internals.is_erased(node):
                yield node

    def check_movable(self, source: Node, target: Node, values: Iterable[Node]) -> None:
        """Decline unless work on `values` gives the same at `source` and at the later `target`."""
        if not self.effects.same_mode(source, target):
            raise Decline("it crosses a switch of mode, such as no_grad or autocast")
        for value in values:
            if writer := self.effects.write_between(value, source, target):
                raise Decline(f"an input may be written on the way, at {source_line(writer)}")

    def place(
        self, members: Collection[Node], inputs: Collection[Node], ignoring: Collection[Node] = ()
    ) -> Node:
        """The member before which one call can do the work of all `members`, or `Decline`.

        `ignoring` holds readers of the members that will be erased with them.
        """
        ordered = sorted(members)
        for earlier, later in pairwise(ordered):
            self.check_movable(earlier, later, [*inputs, *members])
        anchor = next((m for m in ordered if all(value < m for value in inputs)), None)
        if any(value in members for value in inputs):
            anchor = None
        outside = (user for member in members for user in member.users if user not in members)
        if anchor is None or any(user < anchor and user not in ignoring for user in outside):
            raise Decline("a result is needed before all the inputs exist")
        return anchor

    def locate(self, size: Size) -> SizeSource:
        """Find the first node or axis that has `size`, so that equal sizes become equal nodes."""
        if (fixed := fixed_size(size)) is not None:
            return fixed

        def matches(other: Any) -> bool:
            if not isinstance(other, torch.SymInt):
                return False
            hints = internals.size_hint(other), internals.size_hint(size)
            may_match = None in hints or hints[0] == hints[1]  # far quicker than the proof
            return may_match and internals.known_true(other == size)

        for node in self.graph.nodes:
            if matches(example(node)):
                return node
            if is_tensor(node):
                for axis, length in enumerate(tensor(node).shape):
                    if matches(length):
                        return node, axis
        raise Decline(f"the size {size} is not at hand in the graph")

    def emit(
        self, anchor: Node, target: Any, *arguments: Any, like: Any = None, **keywords: Any
    ) -> Node:
        """Add a pure call, or with a name a method call, before `anchor`.

        `like` is its example, where that is known from what it replaces.
        """
        with self.graph.inserting_before(anchor):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(kind, target, arguments, keywords)
        node.meta.update(internals.place_in(anchor.meta))
        self.effects.add_pure(node, anchor)
        if like is None:
            values = list(map_arg(arguments, example))
            function = getattr(torch.Tensor, target) if isinstance(target, str) else target
            function = partial(function, **map_arg(keywords, example))
            # The mode at the anchor is not the present one; its example tells if gradients flow.
            flows = any(part.requires_grad for part in tensors_in(example(anchor)))
            with torch.set_grad_enabled(flows):
                like = internals.run_on_examples(function, values, next(tensors_in(values)))
        node.meta["example_value"] = like
        return node

    def emit_sizes(self, anchor: Node, sizes: Sequence[SizeSource]) -> list[int | Node]:
        return [self.emit(anchor, "size", *s) if isinstance(s, tuple) else s for s in sizes]

    def emit_items(self, anchor: Node, results: Node) -> list[Node]:
        """One node for each element of a call's tuple of results."""
        return [
            self.emit(anchor, operator.getitem, results, position, like=value)
            for position, value in enumerate(example(results))
        ]

    def emit_cast(self, anchor: Node, value: Node, dtype: torch.dtype) -> Node:
        return value if tensor(value).dtype == dtype else self.emit(anchor, "to", value, dtype)

    def emit_columns(self, anchor: Node, linear: Linear, widths: list[int]) -> list[Node]:
        """A linear's weight as [outputs, inputs], cut into blocks of these widths."""
        weight = self.emit(anchor, "t", linear.weight) if linear.transposed else linear.weight
        if len(widths) <= 1:
            return [weight]
        return self.emit_items(anchor, self.emit(anchor, columns, weight, widths))

    def emit_gather(self, anchor: Node, table: Node, dim: int, like: Gather) -> Node:
        """Rows of `table` along `dim`, by the index of another gather."""
        index = like.index
        index = index if tensor(index).ndim == 1 else self.emit(anchor, "flatten", index)
        if like.wrap:
            return self.emit(anchor, operator.getitem, table, (*[slice(None)] * dim, index))
        return self.emit(anchor, "index_select", table, dim, index)

    def may_change_later(self, value: Node, anchor: Node) -> bool:
        """Whether the graph after `anchor`, or its caller, could write to `value`."""
        exposed = self.effects.is_callers(value) and not self.checkpointed
        return exposed or self.effects.write_between(value, anchor) is not None

    def emit_kept(self, anchor: Node, piece: Node, linear: Linear) -> Node:
        """A `piece` of a linear's input, in its dtype, that backward may keep.

        Eager keeps the concatenated or gathered copy, so the program is free to write to the piece
        afterwards, in this graph or after it. Where it could, backward gets a copy.
        """
        result = tensor(linear.node)
        is_kept = result.requires_grad and tensor(linear.weight).requires_grad
        if is_kept and self.may_change_later(piece, anchor):
            return self.emit(anchor, snapshot, piece, result.dtype)
        return self.emit_cast(anchor, piece, result.dtype)

    def replace(self, *pairs: tuple[Node, Node]) -> None:
        """Put each new node in the place of an old one, and erase what that leaves unused."""
        successors = dict(pairs)
        for old, new in pairs:
            new.meta["example_value"] = example(old)  # keeps its views known as aliases
            for user in list(old.users):  # all its operands at once, since it may have thousands
                user.args = map_arg(user.args, lambda node: successors.get(node, node))
                if user.kwargs:
                    user.kwargs = map_arg(user.kwargs, lambda node: successors.get(node, node))
            self.erase_unused([old])

    @contextmanager
    def separate_outputs(self) -> Iterator[None]:
        """Meanwhile each result has its own output node, so replacing one does not visit all."""
        output = self.graph.output_node()
        with self.graph.inserting_before(output):
            own = {node: self.graph.output(node) for node in output.all_input_nodes}
        arguments, output.args = output.args, ()
        try:
            yield
        finally:
            output.args = map_arg(arguments, lambda node: own[node].args[0])
            for node in own.values():
                self.graph.erase_node(node)

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.users and self.effects.is_removable(node):
                self.effects.forget(node)
                pending += node.all_input_nodes
                self.graph.erase_node(node)
