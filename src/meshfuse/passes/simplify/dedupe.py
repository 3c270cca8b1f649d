"""dedupe: a pure call that repeats an earlier one takes the earlier one's result.

    a = edge_index[0]; ...; b = edge_index[0]   ->   b is a

Libraries re-derive such values at each use, and the other rules compare nodes. No value changes.
Near miss: `sin(x)`, a write to x or to a view of it, and `sin(x)` again.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from meshfuse import internals
from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.decisions import Decline, source_line
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.recognise.spellings import as_segment_reduction
from meshfuse.graph.rowwise import frozen
from meshfuse.graph.values import is_view, same_shape, storages, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.passes.context import Context, each_call
from meshfuse.passes.simplify.counts import is_counted, merge_selections


def _behind_outputs(graph: Graph) -> set[Node]:
    """What is returned as it is, as a view, or as a `clone`, which PyTorch may remove."""

    def sources(node: Node) -> list[Node]:
        return node.all_input_nodes if call_named(node, "clone") or is_view(node) else []

    return set(closure(graph.output_node().all_input_nodes, sources, lambda _: True))


class Repeats:
    """Merges each call that it is shown into the last equal one."""

    def __init__(self, ignored: Mapping[Any, str] | None = None) -> None:
        self._ignored = ignored or {}  # for an operator, an argument that may differ
        self._seen: dict[Hashable, Node] = {}
        self._returned: set[Node] | None = None

    def merge(self, node: Node, editor: Editor) -> Node | None:
        """The earlier node that took the place of `node`, if any."""
        effects = editor.effects
        if not effects.is_removable(node) or effects.is_overwritten(node):
            return None
        arguments = node.args
        if ignored := self._ignored.get(node.target):
            arguments = tuple(v for name, v in arguments_of(node).items() if name != ignored)
        key = (node.target, frozen(arguments), frozen(node.kwargs), effects.mode(node))
        earlier = self._seen.get(key)
        if earlier is None or not earlier.users:
            self._seen[key] = node
            return None
        if self._returned is None:  # stays true, since none of them is merged
            self._returned = _behind_outputs(node.graph)
        is_returned = node in self._returned or effects.escapes(node)
        if is_returned or earlier in self._returned or effects.escapes(earlier):
            self._seen[key] = earlier if is_returned else node
            raise Decline("the caller gets one of the results and may write to it")
        for value in node.all_input_nodes:
            if writer := effects.write_between(value, earlier, node):
                self._seen[key] = node
                raise Decline(f"an input may be written in between, at {source_line(writer)}")
        if is_counted(node) and not merge_selections(node, earlier, editor):
            return None
        node.replace_all_uses_with(earlier)
        editor.erase_unused([node])
        return earlier

    def __call__(self, node: Node, context: Context) -> str | None:
        merged = self.merge(node, context.editor)
        is_work = storages(node) and not internals.is_operator(node.target, snapshot)
        return "reused an equal, earlier result" if merged and is_work else None


def merge_repeats(context: Context) -> None:
    each_call(Repeats())(context)


def merge_constants(context: Context) -> None:
    """Merge tensors that a trace captured separately, if they have the same bits."""
    editor, seen = context.editor, dict[Hashable, list[tuple[Node, torch.Tensor]]]()
    for node in editor.graph.find_nodes(op="get_attr"):
        value = getattr(editor.graph.owning_module, str(node.target), None)
        if not str(node.target).startswith("_tensor_constant") or type(value) is not torch.Tensor:
            continue
        if value.requires_grad or value.layout != torch.strided or value.is_meta:
            continue
        if editor.effects.is_overwritten(node) or editor.effects.escapes(node):
            continue
        bits = value.new_empty(value.numel()).copy_(value.flatten()).view(torch.uint8)
        key = value.shape, value.stride(), value.dtype, value.device, int(bits.sum())
        alike = seen.setdefault(key, [])
        if earlier := next((other for other, theirs in alike if torch.equal(theirs, bits)), None):
            node.replace_all_uses_with(earlier)
            context.record.apply("dedupe", node, "reused an equal constant")
            editor.graph.erase_node(node)
        else:
            alike.append((node, bits))


def merge_reductions(context: Context) -> None:
    """Equal reductions over segments, such as the sums that PyTorch Geometric makes for a mean and
    again for a deviation. Each adds into zeros of its own, so they are no repeated calls."""
    editor, seen = context.editor, dict[Hashable, Node]()
    effects = editor.effects

    def is_private(node: Node) -> bool:
        is_written = any((call := as_call(user)) and call.in_place for user in node.users)
        return not (is_written or effects.escapes(node) or effects.write_between(node, node))

    for node in editor.nodes():
        with suppress(Decline):  # a scatter that is no such reduction, or may not be moved
            found = as_segment_reduction(node, effects)
            if found is None or found.base or not is_private(node) or is_counted(node):
                continue
            earlier = seen.setdefault(replace(found, node=found.values), node)
            if earlier is not node and same_shape(tensor(earlier).shape, tensor(node).shape):
                editor.check_movable(earlier, node, [found.values, found.index])
                context.record.apply(context.name, node, "reused an equal, earlier reduction")
                node.replace_all_uses_with(earlier)
                editor.erase_unused([node])
