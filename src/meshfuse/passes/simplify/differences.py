"""Part of `split_linear`: a piece that is the difference of two rows of one table, as in EdgeConv.

    linear(x[s] - x[r], W)   ->   p[s] + (-p)[r]      where p = x W^T

Eager subtracts first, so this is as accurate only if `p` has many more digits than the result (see
`ops.differences`). Near miss: a linear in float32.
"""

from dataclasses import dataclass

import torch
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import Gather, Linear, as_gather, functional
from meshfuse.graph.values import elements, same_shape, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.ops.differences import difference_term, project_centred
from meshfuse.passes import profit
from meshfuse.passes.context import Context


@dataclass(frozen=True)
class Difference:
    node: Node
    plus: Gather
    minus: Gather


def as_difference(node: Node, effects: Effects) -> Difference | None:
    call = functional(node, effects, "sub", "subtract")
    if call is None or node.kwargs or len(node.args) != 2:
        return None
    plus, minus = (as_gather(n, effects) if isinstance(n, Node) else None for n in node.args)
    if not plus or not minus or not plus.dim == minus.dim < tensor(node).ndim - 1:
        return None
    is_alike = same_shape(tensor(plus.node).shape, tensor(minus.node).shape)
    return Difference(node, plus, minus) if is_alike else None


def check_difference(found: Difference, linear: Linear, context: Context) -> None:
    """Decline unless the difference can be taken after the linear, and that pays."""
    editor, table, node = context.editor, found.plus.table, linear.node
    given, dtype = tensor(table), tensor(node).dtype
    if dtype not in (torch.float16, torch.bfloat16):
        raise Decline(f"in {dtype}, subtracting after the linear would lose digits")
    if given.dtype != dtype and (given.dtype, dtype) != (torch.float32, torch.bfloat16):
        raise Decline(f"{dtype} may hold the differences of a table in {given.dtype}, but not it")
    if found.minus.table is not table or not elements(given.shape):
        raise Decline("the difference is not of two rows of one table")
    nodes, edges = elements(given.shape) or 0, elements(tensor(found.node).shape) or 0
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
        if tensor(node).requires_grad and editor.effects.write_between(gather.index, node):
            raise Decline("backward would keep an index that is written later")
    editor.check_movable(found.node, node, [found.node])


def emit_difference(
    editor: Editor, found: Difference, linear: Linear, weight: Node
) -> tuple[Node, list[Node]]:
    """The projected table, and the term for the weight's gradient if there is one."""
    node, table, dim = linear.node, found.plus.table, found.plus.dim
    projected = editor.emit(node, project_centred, table, weight, dim)
    if not (tensor(node).requires_grad and tensor(weight).requires_grad):
        return projected, []
    kept = [table, found.plus.index, found.minus.index]
    if editor.may_change_later(table, node):
        kept[0] = editor.emit(node, snapshot, table, tensor(table).dtype)
    return projected, [editor.emit(node, difference_term, kept[0], weight, *kept[1:], dim)]
