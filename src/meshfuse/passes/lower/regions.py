"""What one checkpointed region hands to the next is kept for backward, as without the rules.

PyTorch keeps such a result only if it is no view, and takes each of a call's several results for
one. Ours mostly are, so backward would begin by recomputing all regions and hold them all at once.
A copy at the region's end is no view. It is removed after autograd, and so never runs.
"""

from collections import Counter

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.graph.editor import Editor
from meshfuse.graph.traced import memory
from meshfuse.graph.values import is_row_major, is_tensor, storages, tensor
from meshfuse.ops.regions import region_mark, region_result
from meshfuse.ops.views import columns


def mark_results(editor: Editor) -> None:
    """In a region's body. Results that share their memory have to go on sharing it."""
    output = editor.graph.output_node()
    ours = {
        key
        for node in editor.nodes()
        if (name := internals.operator_name(node.target)) and name[0] == "meshfuse"
        if node.target is not columns
        for key in storages(node)
    }
    returned = Counter(key for node in output.all_input_nodes for key in storages(node))
    for node in filter(is_tensor, output.all_input_nodes):
        is_alone = all(key in ours and returned[key] == 1 for key in storages(node))
        if is_alone and tensor(node).requires_grad and is_row_major(tensor(node)):
            marked = editor.emit(node, region_result, node, like=tensor(node))
            output.prepend(marked)  # after any write to it
            output.replace_input_with(node, marked)


def remove_marks(module: GraphModule) -> None:
    """A copy stays if the graph returns its source too: PyTorch takes the two to be apart."""
    graph = module.graph
    marks = graph.find_nodes(op="call_function", target=region_mark)
    returned = {memory(node) for node in graph.output_node().all_input_nodes} if marks else set()
    for mark in marks:
        [source] = mark.all_input_nodes
        if mark in returned:
            if memory(source) in returned:
                continue
            returned.add(memory(source))
        mark.replace_all_uses_with(source)
        graph.erase_node(mark)
    if marks:
        module.recompile()
