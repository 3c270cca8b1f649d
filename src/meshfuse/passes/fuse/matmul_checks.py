"""What the two forms of the `matmul` rule must leave alone."""

from collections.abc import Callable, Iterable

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import is_tensor, storages, tensor
from meshfuse.passes.materialised import is_matmul

_STEPS_OF_ATTENTION = 6  # scales, masks, casts and dropout, on either side of the softmax


def _nearby(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """What is a few steps away, with no matmul in between."""
    found, edge = [], [node]
    for _ in range(_STEPS_OF_ATTENTION):
        found += (edge := [n for near in edge for n in neighbours(near) if n not in found])
        edge = [n for n in dict.fromkeys(edge) if not is_matmul(n)]
    return found


def _has_keys(matmul: Node) -> bool:
    """Whether it multiplies two batches of matrices, and not one batch by a weight."""
    operands = [n for n in matmul.all_input_nodes if is_tensor(n)]
    return all(tensor(operand).ndim >= 3 for operand in operands)


def is_attention(node: Node) -> bool:
    """Whether it is one of the two matmuls around a softmax of queries times keys.

    Transolver's slices look similar, but their softmax follows a linear and has two readers.
    """

    def earlier(near: Node) -> list[Node]:
        return _nearby(near, lambda n: n.all_input_nodes)

    def later(near: Node) -> list[Node]:
        return _nearby(near, lambda n: n.users)

    for softmax in (*earlier(node), *later(node)) if tensor(node).ndim >= 3 else ():
        if call_named(softmax, "softmax", "_softmax", "_safe_softmax"):
            scores = [n for n in earlier(softmax) if is_matmul(n) and _has_keys(n)]
            readers = set(filter(is_matmul, later(softmax)))
            if scores and len(readers) == 1 and node in (*scores, *readers):
                return True
    return False


def kept_inputs(operand: Node, other: Node, anchor: Node, editor: Editor) -> list[Node]:
    """The graph inputs that backward reads through `operand`, of which eager may keep a copy."""
    if not (tensor(anchor).requires_grad and tensor(other).requires_grad):
        return []
    inputs = editor.graph.find_nodes(op="placeholder")
    roots = [node for node in inputs if is_tensor(node) and storages(node) & storages(operand)]
    is_returned = not roots and editor.effects.escapes(operand)
    if is_returned or editor.effects.write_between(operand, anchor):
        raise Decline("backward would read an operand that may be written after the matmul")
    return roots
