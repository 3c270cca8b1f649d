"""dedupe, for calls that count: a second selection by an equal mask takes the first one's result.

    edges[:, a != b]; ...; edges[:, a != b]   ->   one selection, and one size that depends on data

Each layer of PyTorch Geometric removes the self-loops anew. Merged, the layers wait for the GPU
once and share their index plans.
Near miss: equal masks that select from different tensors. Those masks have to stay apart too.
"""

from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.editor import Editor
from meshfuse.graph.rowwise import frozen
from meshfuse.graph.values import storages


def _counters(node: Node) -> list[Node]:
    """The calls whose size comes from the values of `node`, or of a view of it."""
    users = [user for user in node.users if user.op != "output"]
    views = (user for user in users if storages(user) & storages(node))
    return [*filter(internals.new_sizes, users), *(c for view in views for c in _counters(view))]


def is_counted(node: Node) -> bool:
    """Such a node cannot simply be merged with an equal one.

    PyTorch remembers each tensor's count, and fails if two sizes that it captured as different turn
    out to be one.
    """
    return bool(_counters(node))


def merge_selections(mask: Node, earlier: Node, editor: Editor) -> bool:
    """Merge the calls that count two equal masks, if those are equal too. Returns if it did."""
    effects, counters = editor.effects, (_counters(earlier), _counters(mask))
    if editor.checkpointed or any(len(each) != 1 for each in counters):
        return False
    [first], [second] = counters
    if not call_named(second, "getitem", "nonzero") or second.target != first.target:
        return False
    merged = map_arg((second.args, second.kwargs), lambda node: earlier if node is mask else node)
    if frozen(merged) != frozen((first.args, first.kwargs)) or not first < second:
        return False
    if any(effects.escapes(each) or effects.is_overwritten(each) for each in (first, second)):
        return False
    if any(effects.write_between(each, first, second) for each in first.all_input_nodes):
        return False
    if not effects.same_mode(first, second) or effects.is_overwritten(earlier):
        return False
    internals.identify_sizes(second, first)
    second.replace_all_uses_with(first)
    editor.graph.erase_node(second)
    return True
