"""A gradient inside a graph loses its history where it passes through an `autograd.Function`.

    autograd.grad(Cube.apply(x).sum(), x, create_graph=True)        second derivatives lack terms

Dynamo traces the function's backward with gradients off, whatever `create_graph` says. The graph
therefore cannot be mended, and the frame that it came from runs eagerly.
"""

from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import Call, target_name
from meshfuse.graph.effects import subgraphs
from meshfuse.graph.motion import closure
from meshfuse.graph.values import example, tensors_in


def _calls_a_function(node: Node) -> bool:
    inner = (each for body in subgraphs(node) for each in body.graph.nodes)
    return internals.is_custom_function(node.target) or any(map(_calls_a_function, inner))


def _creates_graph(node: Node) -> bool:
    name = target_name(node) if node.op == "call_function" else ""
    is_gradient = name in ("grad", "_autograd_grad")
    return is_gradient and bool(Call(node, name, False).argument(4, "create_graph"))


def gradient_through_function(module: GraphModule) -> Node | None:
    """A gradient with `create_graph` of a value that comes from an `autograd.Function`."""
    inputs = [example(node) for node in module.graph.find_nodes(op="placeholder")]
    if not any(each.requires_grad for each in tensors_in(inputs)):
        return None
    for node in filter(_creates_graph, module.graph.nodes):
        if any(
            map(
                _calls_a_function,
                closure([node], lambda each: each.all_input_nodes),
            )
        ):
            found: Node = node
            return found
    return None
