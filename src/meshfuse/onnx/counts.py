"""The transposes and products of a graph, for `meshfuse onnx explain`."""

from collections import Counter

from torch.fx import GraphModule, Node

from meshfuse.graph.arguments import argument
from meshfuse.graph.calls import call_named
from meshfuse.graph.decisions import source_line
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.matmuls import as_permutation
from meshfuse.ops.contraction import contraction
from meshfuse.ops.mlp import mlp
from meshfuse.ops.projection import project
from meshfuse.ops.shared_input_linears import shared_input_linears
from meshfuse.ops.short_contraction import short_contraction
from meshfuse.ops.sum_terms import sum_terms

_PLAIN = ("linear", "matmul", "addmm", "einsum")
_FUSED = (contraction, mlp, project, short_contraction, shared_input_linears, sum_terms)


def _is_attention(node: Node) -> bool:
    return call_named(node, "scaled_dot_product_attention") is not None


def _is_fused(node: Node) -> bool:
    return node.target in _FUSED or _is_attention(node)


def count_calls(module: GraphModule) -> Counter[str]:
    """A transpose that a fused call reads or writes through strides is part of that call."""
    effects, counts = Effects(module), Counter[str]()

    def is_read_in_place(node: Node) -> bool:
        return all(
            is_read_in_place(user) if as_permutation(user, effects) else _is_fused(user)
            for user in node.users
        )

    for node in module.graph.nodes:
        if permutation := as_permutation(node, effects):
            source = permutation[0]
            is_continued = as_permutation(source, effects) and source_line(source) == source_line(
                node
            )
            is_absorbed = is_read_in_place(node) or _is_attention(source)
            counts["transposes"] += not (is_continued or is_absorbed)  # a node may take two calls
        elif node.target is mlp:
            counts["products"] += len(argument(node, "activations"))  # one for each layer
        else:
            counts["products"] += _is_fused(node) or call_named(node, *_PLAIN) is not None
    return counts
