"""AOTAutograd's disk cache forgets the value of a float variable that tracing compiled in.

    f = torch.compile(lambda x, t: layer_norm(x, eps=2 * t) * t)
    f(x, 0.1);  f(x, 0.5);  f(x, 2.0)        the last call runs with the eps of the one before

The cache keeps neither that value nor the guard on it, so a graph where this can happen skips the
cache. Inductor's own cache sees the values, and stays on.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.values import example


def _is_arithmetic(node: Node) -> bool:
    """Whether PyTorch can compute `node` with the float held in a tensor, as a variable.

    It cannot for the `Scalar` overloads of ATen's operators.
    """
    if internals.operator_name(node.target) or len(node.args) != 2 or node.kwargs:
        return False
    return call_named(node, "add", "sub", "mul", "div") is not None


def _may_fix_a_float(module: GraphModule) -> bool:
    """Whether tracing may compile in the value of a float that Dynamo made a variable."""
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


def without_stale_floats(module: GraphModule) -> AbstractContextManager[None]:
    """For the time of compiling `module`."""
    return internals.without_autograd_cache() if _may_fix_a_float(module) else nullcontext()
