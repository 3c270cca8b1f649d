"""batch, for what follows it: a chain of scatters of the pieces becomes one scatter of the whole.

    y = y.index_copy(d, i1, p1);  y = y.index_copy(d, i2, p2); ...   ->   one, by join(i1, i2)

Where targets overlap the later one still wins. `index_add` goes the same way.
Near miss: a chain whose intermediate result something else reads.
"""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.editor import sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import functional
from meshfuse.graph.values import example, is_tensor, tensor
from meshfuse.ops.concat_split import cut, join
from meshfuse.ops.last_writer import copy_in_order
from meshfuse.passes.checks import require_known_sizes, require_regular
from meshfuse.passes.context import Context


class _Link(NamedTuple):
    node: Node
    base: Node
    targets: Node
    piece: Node
    kind: tuple[Any, ...]  # the name, the axis and the index's dtype


def _as_link(node: Any, effects: Effects) -> _Link | None:
    call = functional(node, effects, "index_copy", "index_add") if isinstance(node, Node) else None
    if call is None or node.kwargs.get("alpha", 1) != 1:
        return None
    axis, index, piece = (
        call.argument(1, "dim"),
        call.argument(2, "index"),
        call.argument(3, "source"),
    )
    if not (isinstance(axis, int) and is_tensor(index) and is_tensor(piece)):
        return None
    source = piece.all_input_nodes[0] if piece.target is operator.getitem else None
    if not (isinstance(source, Node) and internals.is_operator(source.target, cut)):
        return None
    kind = call.name, axis % tensor(node).ndim, tensor(index).dtype
    return _Link(node, call.first, index, piece, kind) if tensor(index).ndim == 1 else None


def _follows(earlier: _Link | None, later: _Link | None) -> bool:
    if earlier is None or later is None:
        return False
    return (
        later.base is earlier.node
        and sole_user(earlier.node) is later.node
        and earlier.kind == later.kind
    )


def merge_scatters(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    link = _as_link(node, effects)
    if link is None or _follows(link, _as_link(sole_user(node), effects)):
        return None
    links = [link]
    while _follows(earlier := _as_link(links[0].base, effects), links[0]) and earlier:
        links.insert(0, earlier)
    if len(links) < 2:
        return None
    require_known_sizes(node)
    require_regular(node)
    for link in links:
        editor.check_movable(link.node, node, [link.base, link.targets, link.piece, link.node])
    name, axis, _ = link.kind
    pieces = [link.piece for link in links]
    split = pieces[0].all_input_nodes[0]
    in_order = [piece.args for piece in pieces] == [
        (split, at) for at in range(len(example(split)))
    ]
    rows = argument(split, "whole")
    is_whole = (
        in_order
        and argument(split, "axis") == axis
        and not effects.write_between(rows, split, node)
    )
    if not is_whole or any(map(effects.is_overwritten, pieces)):
        rows = editor.emit(node, join, pieces, axis)
    index = editor.emit(node, join, [link.targets for link in links], 0)
    target = copy_in_order if name == "index_copy" else name
    editor.replace(
        (node, editor.emit(node, target, links[0].base, axis, index, rows, like=tensor(node)))
    )
    return f"merged {len(links)} scatters"


def rejoin(node: Node, context: Context) -> None:
    """`elements` joins the pieces of a chain of scatters itself. They need not be cut for that."""
    if not internals.is_operator(node.target, join):
        return
    editor, pieces, axis = context.editor, list(argument(node, "pieces")), argument(node, "axis")
    sources = (piece.all_input_nodes[0] for piece in pieces if piece.target is operator.getitem)
    for split in dict.fromkeys(sources):
        if not internals.is_operator(split.target, cut) or argument(split, "axis") != axis:
            continue
        items, whole = [(split, at) for at in range(len(example(split)))], argument(split, "whole")
        given = [piece.args if piece.target is operator.getitem else None for piece in pieces]
        first = given.index(items[0]) if items[0] in given else 0
        run = slice(first, first + len(items))
        if given[run] == items and editor.effects.never_written(whole, *pieces[run]):
            pieces[run] = [whole]
    if len(pieces) == len(argument(node, "pieces")):
        return
    is_private = editor.effects.never_written(node) and not editor.effects.escapes(node)
    if len(pieces) > 1 or not is_private or not tensor(pieces[0]).is_contiguous():
        editor.replace((node, editor.emit(node, join, pieces, axis, like=tensor(node))))
    else:
        node.replace_all_uses_with(pieces[0])
        editor.erase_unused([node])
