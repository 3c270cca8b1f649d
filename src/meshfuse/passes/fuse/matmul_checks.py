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


def is_attention(node: Node) -> bool:
    ways: list[Callable[[Node], Iterable[Node]]] = [lambda n: n.users, lambda n: n.all_input_nodes]
    return tensor(node).ndim >= 3 and any(
        call_named(softmax, "softmax", "_softmax") and any(map(is_matmul, _nearby(softmax, way)))
        for way in ways
        for softmax in _nearby(node, way)
    )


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
