"""prologue: inputs that the graph only joins are joined before the compiled code is called.

Compiled code checks the strides and alignment of each input, and a CUDA graph copies each. With a
few inputs for every boundary, that takes the host longer than their kernels run.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.effects import Effects
from meshfuse.graph.values import fixed_size, is_tensor, tensor
from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.concat_split import join
from meshfuse.passes import profit


class Prologue(NamedTuple):
    """The graph takes the arguments at the positions `kept`, and then one for each join."""

    kept: Sequence[int] = ()
    joins: Sequence[tuple[list[int], int]] = ()  # positions, and the axis
    at_once: Callable[[Sequence[Tensor]], Any] | None = None  # all joins; it may return None

    def before(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        kept, joins, at_once = self
        if not joins:
            return compiled
        pieces = itemgetter(*(at for own, _ in joins for at in own))

        def one_by_one(given: Sequence[Any]) -> list[Tensor]:
            with internals.without_autocast():
                return [torch.cat([given[at] for at in own], a).contiguous() for own, a in joins]

        def call(*given: Any) -> Any:
            joined = (at_once and at_once(pieces(given))) or one_by_one(given)
            return compiled(*[given[at] for at in kept], *joined)

        return call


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


def _in_one_launch(found: Sequence[Node]) -> Callable[[Sequence[Tensor]], Any] | None:
    joins = [([*map(tensor, argument(n, "pieces"))], argument(n, "axis"), tensor(n)) for n in found]
    device = tensor(found[0]).device
    fits = all(
        piece.is_contiguous()
        and (piece.dtype, piece.device, piece.ndim) == (whole.dtype, device, whole.ndim)
        and whole.dtype in (torch.float32, torch.float64, torch.int32, torch.int64)
        and 0 < whole.numel() <= profit.JOINS_MAX_ELEMENTS
        for pieces, _, whole in joins
        for piece in pieces
    )
    if not fits or len(joins) < profit.JOINS_MIN_COUNT or why_no_kernels(device, torch.float32):
        return None
    from meshfuse.kernels.joins import Joins

    return Joins(joins)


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
    examples, last, at_once = [], max(placeholders), _in_one_launch(found)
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
    return Prologue(kept, joins, at_once), module, [*(inputs[at] for at in kept), *examples]
