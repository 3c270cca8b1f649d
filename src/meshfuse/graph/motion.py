"""Moving pure calls, so that several results can come from one place."""

from collections.abc import Callable, Collection, Iterable

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor


def _closure(
    start: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    keep: Callable[[Node], bool],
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
    for node in nodes:
        if not editor.effects.is_removable(node):
            raise Decline("a call that has to keep its place lies between the subgraphs")
        editor.check_movable(min(node, place), max(node, place), [node, *node.all_input_nodes])


def make_room(
    editor: Editor, work: Collection[Node], inputs: Collection[Node], results: Collection[Node]
) -> Node:
    """A node before which `work` can be done: after all `inputs`, before the readers of `results`.

    No input may depend on a result. The inputs are brought forward, or else the readers put back.
    """
    first, last = min(results), max(results)
    late = _closure(inputs, lambda node: node.all_input_nodes, lambda node: node >= first)
    late = [node for node in late if node.op != "placeholder"]
    if not set(results).isdisjoint(late):
        raise Decline("one of the subgraphs needs the result of another")
    try:
        if any(node.op == "placeholder" and node > first for node in inputs):
            raise Decline("an input of the graph comes late")
        _check(editor, [*late, *work], first)
    except Decline:
        readers = [user for result in results for user in result.users]
        early = _closure(readers, lambda node: node.users, lambda node: node < last)
        _check(editor, [*early, *work], last)
        for node in reversed(early):
            last.append(node)
        return last
    for node in late:
        first.prepend(node)
    return first
