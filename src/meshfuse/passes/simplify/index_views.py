"""dedupe, for indices: a chain of views that ends where it began is the vector that it began with.

    i.unsqueeze(1).expand(-1, 8)[:, 0]   ->   i

Exported models reshape an index anew for each use, and `messages` knows one index by its node.
Near miss: `i.view(-1, 2)[:, 0]`, which is every second entry.
"""

from collections.abc import Hashable

import torch
from torch.fx import Node

from meshfuse.graph.calls import as_call
from meshfuse.graph.values import is_tensor, storages, tensor
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.counts import is_counted


def merge_index_views(context: Context) -> None:
    editor = context.editor
    # What each view is a view of. Two inputs may share memory in this call only, so it is no key.
    bases: dict[Node, Node] = {}
    vectors: dict[Hashable, Node] = {}
    for node in list(editor.graph.nodes):
        if not is_tensor(node) or (value := tensor(node)).dtype not in (torch.int32, torch.int64):
            continue
        call = as_call(node)
        source = call.first if call and not call.in_place else None
        bases[node] = node
        if isinstance(source, Node) and source in bases and editor.effects.is_removable(node):
            bases[node] = bases[source] if storages(source) == storages(node) else node
        if value.ndim != 1:
            continue
        layout = map(str, (value.storage_offset(), *value.shape, *value.stride()))
        earlier = vectors.setdefault((bases[node], value.dtype, *layout), node)
        if earlier is not node and not (editor.effects.escapes(node) or is_counted(node)):
            node.replace_all_uses_with(earlier)
            context.record.apply(context.name, node, "reused an equal, earlier result")
    editor.erase_unused(bases)
