"""prologue: inputs that the graph only joins are joined before the compiled code is called.

Compiled code checks the strides and alignment of each input, and a CUDA graph copies each. With a
few inputs for every boundary, that takes the host longer than their kernels run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.effects import Effects
from meshfuse.graph.values import fixed_size, is_tensor, tensor
from meshfuse.ops.concat_split import join


class Prologue(NamedTuple):
    """The graph takes the arguments at the positions `kept`, and then one for each join."""

    kept: Sequence[int] = ()
    joins: Sequence[tuple[list[int], int]] = ()  # positions, and the axis

    def before(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        kept, joins, cat = self.kept, self.joins, torch.cat

        def call(*given: Any) -> Any:
            with internals.without_autocast():
                joined = [cat([given[at] for at in own], axis).contiguous() for own, axis in joins]
            return compiled(*[given[at] for at in kept], *joined)

        return call if joins else compiled


def _is_constant_input(node: Node) -> bool:
    """Whether `node` is an input of a fixed size that needs no gradient.

    Joining such inputs gives the same in any gradient mode.
    """
    if node.op != "placeholder" or not is_tensor(node) or tensor(node).requires_grad:
        return False
    return None not in map(fixed_size, (*tensor(node).shape, *tensor(node).stride()))


def _joins_of_inputs(module: GraphModule) -> list[Any]:
    calls = (node for node in module.graph.nodes if internals.is_operator(node.target, join))
    return [node for node in calls if all(map(_is_constant_input, node.all_input_nodes))]


def split_off_joins(
    module: GraphModule, inputs: Sequence[Any], note: Callable[[Node, str], None]
) -> tuple[Prologue, GraphModule, list[Any]]:
    """Make each join of inputs an input itself. Returns the new graph and its examples too."""
    found = _joins_of_inputs(module)
    if not found or internals.is_precompiling() or not Effects(module).never_written(*found):
        return Prologue(), module, list(inputs)
    module = internals.copy_captured(module)
    graph, found = module.graph, _joins_of_inputs(module)
    placeholders = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    joins = [
        ([placeholders[piece] for piece in argument(node, "pieces")], argument(node, "axis"))
        for node in found
    ]
    pieces = {piece for node in found for piece in node.all_input_nodes}
    examples, last = [], max(placeholders)
    for node in found:
        with graph.inserting_after(last):
            last = graph.placeholder(f"joined_{node.name}")
        examples.append(internals.adopt_input(last, tensor(node)))
        note(node, f"joins {len(argument(node, 'pieces'))} inputs before the graph is called")
        node.replace_all_uses_with(last)
        graph.erase_node(node)
    for piece in pieces:
        if not piece.users:
            del placeholders[piece]
            graph.erase_node(piece)
    module.recompile()
    kept = [*placeholders.values()]
    return Prologue(kept, joins), module, [*(inputs[at] for at in kept), *examples]
