"""After autograd: a write to an input is noticed even if backward keeps only a view of it.

    y = linear(x, w);  x.add_(1);  y.backward()      with batch axes, `x` is kept as a matrix

Autograd counts the writes to a tensor and its views. To autograd, a view in Inductor's code is an
unrelated tensor, so backward would read the new values and give a wrong gradient. Where the
program had made a copy, as in `linear(x.clone(), w)`, and PyTorch has removed it, it is made again.
Near miss: an input that is kept as it is, like most parameters, which costs no call.
"""

from typing import Any

from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.traced import emit, maker
from meshfuse.graph.values import is_tensor, storages, tensor
from meshfuse.ops.copies import strided_copy
from meshfuse.ops.views import tracked_view


def _is_plain(node: Node) -> bool:
    """Whether its strides and its memory say all: a conjugate or a negated view has a flag too."""
    return is_tensor(node) and not (tensor(node).is_complex() or tensor(node).is_neg())


def track_saved_views(module: GraphModule) -> None:
    output: Any = module.graph.output_node()
    returned = list(output.args[0])
    results = internals.result_positions(module)
    for at, node in enumerate(returned):
        if at in results or not is_tensor(node):
            continue
        base = maker(node)
        views_an_input = base is not node and base.op == "placeholder"
        if not (views_an_input and _is_plain(node) and _is_plain(base)):
            continue
        if storages(node) != storages(base):  # its fake value lies in the program's copy
            returned[at] = emit(output, strided_copy, node)
        elif tensor(base).dtype == tensor(node).dtype:
            returned[at] = emit(output, tracked_view, node, base)
    if returned != list(output.args[0]):
        output.args = (tuple(returned),)
        module.recompile()
