"""A linear whose halves gate each other becomes two, since a row program cannot cut a row.

    u, v = (x W^T).chunk(2, -1);  silu(u) * v   ->   silu(x U^T) * (x V^T)    U, V = W.chunk(2)

`F.glu` is written out likewise. Near miss: queries, keys and values, which are written anyway.
"""

import operator

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.recognise.spellings import Linear, as_linear, functional
from meshfuse.graph.values import is_row_major, row_width, same_shape, tensor
from meshfuse.passes.simplify.slices import as_cut, pieces_of


def _products(half: Node) -> set[Node]:
    """Those that read it, or read an activation of it."""
    near = {*half.users, *(after for reader in half.users for after in reader.users)}
    return {node for node in near if call_named(node, "mul")}


def _halves(node: Node, editor: Editor) -> list[Node] | None:
    """The views of the left and the right half of each row, if nothing else reads `node`."""
    cuts = [as_cut(user, editor) for user in node.users]
    pieces = [piece for cut in cuts if cut for piece in pieces_of(cut)]
    if not all(cuts) or len(pieces) != 2:
        return None
    whole, half = tensor(node), row_width(node) // 2

    def starts_at(piece: Node, column: int) -> bool:
        view = tensor(piece)
        place = [*view.shape, *view.stride(), view.storage_offset()]
        return same_shape(place, [*whole.shape[:-1], half, *whole.stride(), column])

    for left, right in (pieces, pieces[::-1]):
        if starts_at(left, 0) and starts_at(right, half) and _products(left) & _products(right):
            return [left, right]
    return None


def _glu(node: Node, editor: Editor) -> Node | None:
    reader = sole_user(node)
    call = reader and functional(reader, editor.effects, "glu")
    is_of_rows = call and call.argument(1, "dim", default=-1) in (-1, tensor(node).ndim - 1)
    return reader if is_of_rows and not editor.effects.is_overwritten(node) else None


def _emit_halves(linear: Linear, editor: Editor) -> list[Node]:
    node = linear.node

    def cut(parameter: Node) -> list[Node]:
        return editor.emit_items(node, editor.emit(node, torch.chunk, parameter, 2))

    [weight] = editor.emit_columns(node, linear, [])
    biases = cut(linear.bias) if linear.bias else [None, None]
    shape = (*tensor(node).shape[:-1], row_width(node) // 2)
    return [
        editor.emit(
            node, F.linear, linear.x, *pair, like=internals.example_like(tensor(node), shape)
        )
        for pair in zip(cut(weight), biases, strict=True)
    ]


def is_gated(node: Node, editor: Editor) -> bool:
    if not as_linear(node, editor.effects) or row_width(node) % 2 or not is_row_major(tensor(node)):
        return False
    is_alike = all(editor.effects.same_mode(node, user) for user in node.users if as_call(user))
    return is_alike and bool(_halves(node, editor) or _glu(node, editor))


def cut_in_two(node: Node, editor: Editor) -> None:
    """For a linear that `is_gated`."""
    linear, halves = as_linear(node, editor.effects), _halves(node, editor)
    assert linear is not None
    values, gates = _emit_halves(linear, editor)
    if halves:
        for old, new in zip(halves, (values, gates), strict=True):
            old.replace_all_uses_with(new)
        editor.erase_unused(halves)
    else:
        [glu] = node.users
        gated = editor.emit(glu, operator.mul, values, editor.emit(glu, torch.sigmoid, gates))
        editor.replace((glu, gated))
