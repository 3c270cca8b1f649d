"""Backward may read the new value of an input that forward overwrites.

    y = (x + m).tanh().sin();  m.add_(1)        the gradient of x is silently wrong

PyTorch keeps `x` and `m` for backward and computes the sum again there, from the new `m`. So
backward gets a copy, taken before the write. The forward graph is functional except for a last
`copy_` into each written input, so an output that views such an input stands for its old value.
Near miss: an input that backward writes to as well, which is kept for that purpose.
"""

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.traced import maker
from meshfuse.graph.values import tensor
from meshfuse.ops.copies import strided_copy
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten


def _is_written_again(write: Node) -> bool:
    """Whether backward writes to the same input.

    PyTorch then saves the value of the first write, so that it is not applied twice.
    """
    return write.all_input_nodes[-1].meta.get("recompute") == CheckpointPolicy.MUST_SAVE


def keep_overwritten(context: TracedContext) -> None:
    graph = context.module.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    inputs = graph.find_nodes(op="placeholder")
    overwritten = {argument(w, "self") for w in writes if not _is_written_again(w)} & set(inputs)
    output = graph.output_node()
    stale = [node for node in output.all_input_nodes if maker(node) in overwritten]
    for node in stale:
        with graph.inserting_after(max(node, inputs[-1])):
            copy = graph.call_function(strided_copy, (node,))
        copy.meta["val"] = internals.run_on_examples(
            strided_copy, [tensor(node).detach()], tensor(node)
        )
        output.replace_input_with(node, copy)
        context.note(node, "backward keeps a copy of an input that forward overwrites")
