"""Part of `split_linear`: a piece that is the difference of two rows of one table, as in EdgeConv.

    linear(x[s] - x[r], W)   ->   linear((x[s] - x[r]).detach(), W) + plus[s] + minus[r]

The two tables hold zeros, through which `x` gets its gradient by a matmul on the nodes (see
`ops.differences`). The result itself stays a product on the edges: eager subtracts first, often
exactly, and `p[s] - p[r]` would lose the digits in which near neighbours differ.
Near miss: rows of two different tables.
"""

from dataclasses import dataclass

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import Effects
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.recognise.spellings import Gather, Linear, as_gather, functional
from meshfuse.graph.values import elements, same_shape, tensor
from meshfuse.ops.differences import difference_tables
from meshfuse.passes import profit
from meshfuse.passes.context import Context


@dataclass(frozen=True)
class Difference:
    node: Node
    plus: Gather
    minus: Gather


def as_difference(node: Node, effects: Effects) -> Difference | None:
    """None also where no gradient flows, since only backward gains."""
    call = functional(node, effects, "sub", "subtract")
    if call is None or node.kwargs or len(node.args) != 2 or not tensor(node).requires_grad:
        return None
    plus, minus = (as_gather(n, effects) if isinstance(n, Node) else None for n in node.args)
    if not plus or not minus or not plus.dim == minus.dim < tensor(node).ndim - 1:
        return None
    is_alike = same_shape(tensor(plus.node).shape, tensor(minus.node).shape)
    return Difference(node, plus, minus) if is_alike else None


def check_difference(found: Difference, linear: Linear, context: Context) -> None:
    """Decline unless backward can subtract after it has summed, and that pays."""
    editor, table, node = context.editor, found.plus.table, linear.node
    given = tensor(table)
    if found.minus.table is not table or not elements(given.shape):
        raise Decline("the difference is not of two rows of one table")
    nodes, edges = elements(given.shape) or 0, likely_elements(found.node)
    width, outputs = (elements(tensor(each).shape[-1:]) or 0 for each in (table, node))
    context.require_gain(
        edges >= nodes * profit.DIFFERENCE_MIN_DEGREE
        and outputs <= width * profit.DIFFERENCE_MAX_WIDENING,
        "the differences are too few or too thin to repay a second table",
    )
    context.require_gain(
        len(found.node.users) == len(linear.x.users) == 1, "other code reads the differences too"
    )
    for gather in (found.plus, found.minus):
        editor.check_movable(gather.node, node, [table, gather.index, gather.node])
    editor.check_movable(found.node, node, [found.node])


def emit_tables(
    editor: Editor, found: Difference, linear: Linear, weight: Node
) -> list[tuple[Node, Gather]]:
    """The two tables of zeros, each with the gather that it follows."""
    tables = editor.emit(linear.node, difference_tables, found.plus.table, weight)
    return list(zip(editor.emit_items(linear.node, tables), (found.plus, found.minus), strict=True))
