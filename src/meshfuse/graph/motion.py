"""Moving pure calls, so that several results can come from one place."""

from collections.abc import Callable, Collection, Iterable

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor


def closure(
    start: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    keep: Callable[[Node], bool] = lambda _: True,
) -> list[Node]:
    found: set[Node] = set()
    pending = list(start)
    while pending:
        if (node := pending.pop()) not in found and keep(node):
            found.add(node)
            pending += neighbours(node)
    return sorted(found)


def _check(editor: Editor, nodes: Iterable[Node], place: Node) -> None:
    """Decline unless each of `nodes` computes the same at `place`."""
    effects = editor.effects
    has_writes, mode = effects.has_writes, effects.mode(place)
    for node in nodes:
        if not effects.is_removable(node):
            raise Decline("a call that has to keep its place lies between the subgraphs")
        if has_writes or effects.mode(node) != mode:
            editor.check_movable(min(node, place), max(node, place), [node, *node.all_input_nodes])


def _gather_at(
    anchor: Node,
    editor: Editor,
    work: Collection[Node],
    inputs: Collection[Node],
    results: Collection[Node],
) -> Node:
    late = closure(inputs, lambda node: node.all_input_nodes, lambda node: node >= anchor)
    readers = [user for result in results for user in result.users]
    early = closure(readers, lambda node: node.users, lambda node: node <= anchor)
    needed = {*inputs, *(source for node in late for source in node.all_input_nodes)}
    if anchor in early or not needed.isdisjoint([*results, *early]):
        raise Decline("one of the subgraphs needs the result of another")
    _check(editor, [*late, *early, *work], anchor)
    for node in late:
        anchor.prepend(node)
    for node in reversed(early):
        anchor.append(node)
    return anchor


def make_room(
    editor: Editor, work: Collection[Node], inputs: Collection[Node], results: Collection[Node]
) -> Node:
    """Return a node before which `work` can be done, moving other pure calls if need be.

    That place is after all `inputs` and before every reader of `results`. If it is at the last
    result, earlier readers move down. If it is at the first, later inputs move up.
    """
    try:
        return _gather_at(max(results), editor, work, inputs, results)
    except Decline:
        return _gather_at(min(results), editor, work, inputs, results)
