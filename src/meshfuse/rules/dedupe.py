"""dedupe: a pure call that repeats an earlier one takes the earlier one's result.

    a = edge_index[0]; ...; b = edge_index[0]   ->   b is a

Libraries re-derive such values at each use, and the other rules compare nodes. No value changes.
Near miss: `sin(x)`, a write to x or to a view of it, and `sin(x)` again.
"""

from collections.abc import Collection, Hashable
from typing import Any

from torch.fx import Node

from meshfuse.graph.decisions import Decline, source_line
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import storages
from meshfuse.rules.context import Context


def _freeze(value: Any) -> Any:
    if isinstance(value, Node):
        return value
    if isinstance(value, tuple | list):
        return isinstance(value, list), *map(_freeze, value)  # x[[0, 1]] is not x[0, 1]
    if isinstance(value, dict):
        return "dict", *((key, _freeze(item)) for key, item in sorted(value.items()))
    if isinstance(value, slice):
        return "slice", _freeze((value.start, value.stop, value.step))
    if isinstance(value, float | complex):
        return repr(value), type(value)  # 0.0 == -0.0
    return type(value), value if isinstance(value, Hashable) else id(value)  # 1 == True


class Repeats:
    """Merges each call that it is shown into the last equal one."""

    def __init__(self, ignore_last_argument_of: Collection[Any] = ()) -> None:
        self._lenient = ignore_last_argument_of
        self._seen: dict[Hashable, Node] = {}

    def merge(self, node: Node, editor: Editor) -> Node | None:
        """The earlier node that took the place of `node`, if any."""
        effects = editor.effects
        if not effects.is_removable(node) or effects.is_overwritten(node):
            return None
        arguments = node.args[:-1] if node.target in self._lenient else node.args
        key = (node.target, _freeze(arguments), _freeze(node.kwargs), effects.mode(node))
        earlier = self._seen.get(key)
        if earlier is None or not earlier.users:
            self._seen[key] = node
            return None
        if effects.escapes(node) or effects.escapes(earlier):
            self._seen[key] = earlier if effects.escapes(node) else node
            raise Decline("the caller gets one of the results and may write to it")
        for value in node.all_input_nodes:
            if writer := effects.write_between(value, earlier, node):
                self._seen[key] = node
                raise Decline(f"an input may be written in between, at {source_line(writer)}")
        node.replace_all_uses_with(earlier)
        editor.erase_unused([node])
        return earlier

    def __call__(self, node: Node, context: Context) -> str | None:
        merged = self.merge(node, context.editor)
        return "reused an equal, earlier result" if merged and storages(node) else None
