"""Putting one operator in the place of a region."""

import functools
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.values import Size, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.ops.plan import index_plan
from meshfuse.passes.fuse.messages.emit import Emitter
from meshfuse.passes.fuse.messages.loads import Emit, Index
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.steps import Kind, reads_only_shape


def early_readers(region: Region) -> list[Node] | None:
    """What reads a result before the last one, and has to move behind it. None if the region needs
    one of those itself."""
    anchor = max(region.results)
    dying = region.steps.keys() - region.surviving

    def readers(node: Node) -> list[Node]:
        users = (user for user in node.users if not (node in dying and user in dying))
        return [u for u in users if not (node in region.steps and reads_only_shape(u, node))]

    start = (reader for result in region.results for reader in readers(result))
    early = closure(
        start, lambda n: [u for u in readers(n) if u not in dying], lambda n: n <= anchor
    )
    return None if not region.inputs.isdisjoint([*early, *region.results]) else early


class Replacement:
    """It stands at the region's last result. Making it edits nothing, and may raise `Decline`."""

    def __init__(self, region: Region, editor: Editor) -> None:
        self._region, self._editor, self._anchor = region, editor, max(region.results)
        if (early := early_readers(region)) is None:
            raise Decline("it needs something that is computed from one of its own results")
        if not all(map(editor.effects.is_removable, early)):
            raise Decline("a call that has to keep its place reads a result before the last one")
        between = [node for step in region.steps.values() for node in step.between]
        for node in (*region.steps, *between, *early):
            read = [node, *node.all_input_nodes] if node < self._anchor else []
            editor.check_movable(node, self._anchor, read)
        self._early, self._stand_in = early, functools.cache(self._zeros_like)
        self._emitter = Emitter(editor, self._anchor, self._stand_in)

    def _zeros_like(self, node: Node) -> Node:
        """For calls that read only the shape of `node`. Inductor never computes them."""
        model, editor = tensor(node), self._editor
        sizes = editor.emit_sizes(node, [editor.locate(size) for size in model.shape])
        like = internals.example_like(model.detach(), model.shape)
        options = {"dtype": model.dtype, "device": model.device}
        return editor.emit(node, torch.zeros, sizes, like=like, **options)

    def _kept(self, operand: Node) -> Node:
        """Eager's backward reads a gathered copy, so the program may write to the table later."""
        editor, effects = self._editor, self._editor.effects
        is_own = not editor.checkpointed and operand.op != "placeholder"
        if (is_own and effects.escapes(operand)) or effects.write_between(operand, self._anchor):
            return editor.emit(self._anchor, snapshot, operand, tensor(operand).dtype)
        return operand

    def emit_operands(self, emits: Sequence[Emit], read_in_backward: Container[int]) -> list[Node]:
        for node in self._region.steps:
            for reader in [user for user in node.users if reads_only_shape(user, node)]:
                reader.replace_input_with(node, self._stand_in(node))
        operands = enumerate(emit(self._emitter) for emit in emits)
        return [self._kept(node) if at in read_in_backward else node for at, node in operands]

    def emit_sizes(self, sizes: Sequence[Size]) -> list[int | Node]:
        return self._editor.emit_sizes(self._anchor, [*map(self._editor.locate, sizes)])

    def emit_plans(self, indices: Sequence[Index]) -> tuple[list[Node], list[int | Node]]:
        """The three tensors of each index's plan, and each one's number of segments."""
        segments, plans = self.emit_sizes([index.size for index in indices]), []
        for index, size in zip(indices, segments, strict=True):
            plan = self._editor.emit(self._anchor, index_plan, index.node, size, [], [], index.wrap)
            plans += self._editor.emit_items(self._anchor, plan)
        return plans, segments

    def finish(self, target: Any, *arguments: Any) -> None:
        """Call the operator, which returns the region's results, and erase the region."""
        region, editor, anchor = self._region, self._editor, self._anchor
        likes = [tensor(result) for result in region.results]
        results = editor.emit_items(anchor, editor.emit(anchor, target, *arguments, like=likes))
        for at, root in enumerate(region.roots):
            if root.base is not None:
                results[at] = editor.emit(
                    anchor, operator.add, root.base, results[at], like=likes[at]
                )
        for node in reversed(self._early):
            anchor.append(node)
        editor.replace(*zip(region.results, results, strict=True))
        for node, step in reversed(region.steps.items()):
            if step.kind is Kind.DROPOUT:
                editor.effects.add_pure(node, node)  # its mask is drawn by another call now
            editor.erase_unused([node])
