"""edge_index: gathers and scatters read the plain tensor inside PyTorch Geometric's `EdgeIndex`.

    x[edges[0]]   ->   x[edges._data[0]]

`EdgeIndex`, and `Index` for one of its rows, are tensor subclasses that only add facts such as the
sort order. The other rules match no call on a subclass.
Near miss: `edges @ x`, where the index stands for a sparse matrix.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.calls import as_call
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import Size, example, is_tensor, same_size
from meshfuse.passes.context import Context

_CLASSES = ("torch_geometric.edge_index.EdgeIndex", "torch_geometric.index.Index")
# The methods that give an index's offsets, each with the row that it has to be sorted by.
_OFFSETS = {"get_csr": ("is_sorted_by_row", 0), "get_csc": ("is_sorted_by_col", 1)}


def is_wrapped_index(node: Any) -> bool:
    kind = type(example(node)) if isinstance(node, Node) else object
    return f"{kind.__module__}.{kind.__name__}" in _CLASSES


class _Unwrapper:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._plain: dict[Node, Node] = {}

    def plain(self, node: Node) -> Node:
        """A plain tensor with the memory of `node`, made before its first reader."""
        if node not in self._plain:
            whole, anchor = node.all_input_nodes[:1], min(node.users)
            is_row = node.target is operator.getitem and isinstance(node.args[1], int)
            how: tuple[Any, ...] = getattr, node, "_data"
            if is_row and is_wrapped_index(whole[0]):  # so that `dedupe` sees that it repeats
                how = operator.getitem, self.plain(whole[0]), node.args[1]
            self._plain[node] = self._editor.emit(anchor, *how, like=example(node)._data)
        return self._plain[node]


def _reads_entries(reader: Node) -> bool:
    """Whether it is one of PyTorch's own calls, and gives a plain tensor."""
    call = as_call(reader)
    is_known = reader.op == "call_function" or hasattr(torch.Tensor, str(reader.target))
    return call is not None and call.name != "getattr" and is_known and is_tensor(reader)


def emit_sorted_row(editor: Editor, anchor: Node, offsets: Node, rows: Size) -> Node | None:
    """For `(offsets, _), _ = edges.get_csc()`, the index that they describe, which is `edges[1]`.

    A layer may take its softmax by the offsets and its sum by the index. `messages` needs one node.
    """
    call: Any = offsets
    for _ in range(2):
        if call.target is not operator.getitem or call.args[1] != 0:
            return None
        call = call.args[0]
    if call.target not in _OFFSETS or not is_wrapped_index(edges := call.args[0]):
        return None
    is_sorted, row = _OFFSETS[call.target]
    value = example(edges)
    if not getattr(value, is_sorted) or not same_size(value.shape[1], rows):
        return None
    if not editor.effects.never_written(edges):
        return None
    plain = editor.emit(anchor, getattr, edges, "_data", like=value._data)
    return editor.emit(anchor, operator.getitem, plain, row)


def unwrap_indices(context: Context) -> None:
    editor = context.editor
    if not (wrapped := list(filter(is_wrapped_index, editor.graph.nodes))):
        return
    unwrapper = _Unwrapper(editor)
    for node in wrapped:
        if example(node).ndim == 1 and (readers := list(filter(_reads_entries, node.users))):
            context.record.apply(context.name, node, "read the plain tensor inside it")
            for reader in readers:
                reader.replace_input_with(node, unwrapper.plain(node))
    editor.erase_unused(wrapped)
