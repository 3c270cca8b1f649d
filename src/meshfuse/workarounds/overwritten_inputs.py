"""After autograd: backward keeps a copy of an input that forward overwrites.

    y = (x + m).tanh();  m.add_(1)

PyTorch may keep `x` and `m` for backward and compute the sum again there, from the new `m`: under
stock `torch.compile` this gradient is silently wrong. These graphs are functional but for a last
`copy_` into each written input, so an output that is a view of that input stands for its old value.
Near miss: an input that backward writes to as well, which is kept for that purpose.
"""

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse import internals
from meshfuse.graph.traced import maker
from meshfuse.graph.values import tensor
from meshfuse.ops.copies import strided_copy

aten = torch.ops.aten


def _is_written_again(write: Node) -> bool:
    """PyTorch then has the first write's value saved, so that it is not applied twice."""
    return write.all_input_nodes[-1].meta.get("recompute") == CheckpointPolicy.MUST_SAVE


def keep_overwritten(module: GraphModule) -> None:
    graph = module.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    inputs = graph.find_nodes(op="placeholder")
    overwritten = {write.args[0] for write in writes if not _is_written_again(write)} & set(inputs)
    output = graph.output_node()
    stale = [node for node in output.all_input_nodes if maker(node) in overwritten]
    for node in stale:
        with graph.inserting_after(max(node, inputs[-1])):
            copy = graph.call_function(strided_copy, (node,))
        copy.meta["val"] = internals.run_on_examples(
            strided_copy, [tensor(node).detach()], tensor(node)
        )
        output.replace_input_with(node, copy)
    if stale:
        module.recompile()
