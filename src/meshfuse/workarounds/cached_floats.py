"""AOTAutograd's cache forgets the value of a float that tracing compiled in."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.values import example


def _is_arithmetic(node: Node) -> bool:
    """What PyTorch can compute on a tensor that holds the float. Scalar overloads it cannot."""
    if internals.operator_name(node.target) or len(node.args) != 2 or node.kwargs:
        return False
    return call_named(node, "add", "sub", "mul", "div") is not None


def may_fix_a_float(module: GraphModule) -> bool:
    """Whether tracing may compile in the value of a float that Dynamo made a variable.

    AOTAutograd's cache keeps neither that value nor the guard on it.
    """
    variables: set[Node] = set()
    for node in module.graph.nodes:
        operands, is_float = node.all_input_nodes, isinstance(example(node), torch.SymFloat)
        if variables.isdisjoint(operands):
            if is_float and all(isinstance(example(source), Tensor) for source in operands):
                variables.add(node)  # an input; what follows from sizes is guarded with them
        elif not _is_arithmetic(node) or (is_float and not variables.issuperset(operands)):
            return True
        elif is_float:
            variables.add(node)
    return False
