"""regions: the result of a checkpointed region is kept for backward, as it is without the rules.

PyTorch keeps such a result only if it is no view, and it counts each result of a call with several
results as a view. Most of our operators have several. Backward would then begin by recomputing all
regions, and hold them all at once. So each region ends in a *mark*: a copy, which is no view. The
mark is removed after autograd, and never runs.
"""

from collections import Counter

from meshfuse import internals
from meshfuse.graph.traced import memory
from meshfuse.graph.values import is_row_major, is_tensor, storages, tensor
from meshfuse.ops.regions import region_mark, region_result
from meshfuse.ops.views import columns
from meshfuse.passes.context import Context, TracedContext


def mark_results(context: Context) -> None:
    """Mark the results of a region's body, except those that share their memory with another."""
    editor = context.editor
    if not editor.checkpointed:
        return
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
            context.note(node, "keeps the result of a checkpointed region for backward")


def remove_marks(context: TracedContext) -> None:
    """Remove the marks, except where the graph also returns the marked tensor itself.

    PyTorch takes those two for separate tensors, so the copy has to stay.
    """
    graph = context.module.graph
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
        context.note(mark, "removed the mark on a region's result")
