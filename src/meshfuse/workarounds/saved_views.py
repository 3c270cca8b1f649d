"""Autograd misses a write to an input if backward keeps only a view of that input.

    y = linear(x, w);  x.add_(1);  y.backward()      with batch axes, `x` is kept as a matrix

Autograd counts the writes to a tensor and its views. To autograd, a view in Inductor's code is an
unrelated tensor, so backward reads the new values and gives a wrong gradient, where eager raises an
error. So such a view is made again by `tracked_view`. If the program had made a copy, as in
`linear(x.clone(), w)`, and PyTorch has removed that copy, it is put back.
Near miss: an input that is kept as it is, like most parameters, which costs no call.
"""

from typing import Any

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.traced import emit, maker
from meshfuse.graph.values import is_tensor, storages, tensor
from meshfuse.ops.copies import strided_copy
from meshfuse.ops.views import tracked_view
from meshfuse.passes.context import TracedContext


def _is_plain(node: Node) -> bool:
    """Whether strides and memory describe `node`. A conjugate or negated view has a flag too."""
    return is_tensor(node) and not (tensor(node).is_complex() or tensor(node).is_neg())


def track_saved_views(context: TracedContext) -> None:
    if context.kind != "forward":
        return
    module = context.module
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
            context.note(node, "made the program's copy of an input again, for backward")
        elif tensor(base).dtype == tensor(node).dtype:
            returned[at] = emit(output, tracked_view, node, base)
            context.note(node, "has autograd watch an input of which backward keeps a view")
    if returned != list(output.args[0]):
        output.args = (tuple(returned),)
