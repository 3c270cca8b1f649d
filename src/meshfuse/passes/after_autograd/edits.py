"""Reading and replacing the calls around our kernel operators, for the passes of this folder."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from meshfuse import internals
from meshfuse.graph.arguments import argument, item_position
from meshfuse.graph.traced import CAST, emit
from meshfuse.graph.values import is_row_major, is_tensor, same_shape, tensor
from meshfuse.ops.activations import activation_backward
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.ops.matmul import matmul_backward, matmul_forward
from meshfuse.ops.matmul_norm import matmul_norm
from meshfuse.ops.norm import BackwardDtypes, ForwardDtypes, norm_backward, norm_forward

aten = torch.ops.aten

VIEWS = (aten.view.default, aten.reshape.default)
# The outputs of each operator that has several, and the argument that switches each one on.
OUTPUTS: dict[Any, dict[str, str | None]] = {
    norm_forward: {name: name for name in ForwardDtypes._fields},
    matmul_norm: {name: name for name in ForwardDtypes._fields},
    norm_backward: {name: name for name in BackwardDtypes._fields},
    matmul_forward: {"out": None, "pre": "keep_pre"},
    matmul_backward: {"grad": None, "hidden": "recompute", "column_sums": "sum_columns"},
    activation_backward: {"grad": None, "column_sums": "sum_columns"},
}


def without_views(node: Node) -> Node:
    while node.target in VIEWS:
        node = node.all_input_nodes[0]
    return node


def output_of(node: Node) -> tuple[Node, str] | None:
    """For an output of an operator in `OUTPUTS`, or a view of one: the call and the name."""
    node = without_views(node)
    if node.target is operator.getitem and (call := node.all_input_nodes[0]).target in OUTPUTS:
        return call, list(OUTPUTS[call.target])[item_position(node)]
    return None


def output_name(item: Node) -> str | None:
    found = output_of(item)
    return found[1] if found else None


def emit_output(before: Node, call: Node, name: str) -> Node:
    return emit(before, operator.getitem, call, list(OUTPUTS[call.target]).index(name))


def replace(old: Node, new: Node, shaped_like: Node) -> None:
    """Put `new` in the place of `old`. If `shaped_like` is a view, `new` gets its shape first."""
    if shaped_like.target in VIEWS:
        _, shape = shaped_like.args
        new = emit(old, aten.reshape.default, new, shape)
    old.replace_all_uses_with(new)
    pending = [old]
    while pending:  # only the few pure kinds of node that these edits leave behind
        node = pending.pop()
        kinds = (
            *VIEWS,
            CAST,
            aten.sum.dim_IntList,
            operator.getitem,
            cublas_matmul,
            aten.permute.default,
            matmul_forward,
            matmul_backward,
        )
        if not node.users and (node is old or node.target in kinds):
            pending += node.all_input_nodes
            if not internals.is_erased(node):
                node.graph.erase_node(node)


def is_exclusive(node: Node) -> bool:
    """Whether one reader alone sees `node` and what it is a view of."""
    return len(node.users) == 1 and (
        node.target not in VIEWS or is_exclusive(node.all_input_nodes[0])
    )


def is_returned(node: Node) -> bool:
    return any(
        user.op == "output" or (getattr(user.target, "is_view", False) and is_returned(user))
        for user in node.users
    )


def is_widening(node: Node) -> bool:
    return node.target is CAST and argument(node, "dtype") == torch.float32


def is_plain_sum(node: Node) -> bool:
    """Whether `node` is a sum with no dtype, or with the float32 that CUDA's autocast gives it."""
    return node.target is aten.sum.dim_IntList and node.kwargs in ({}, {"dtype": torch.float32})


def is_column_sum(node: Node) -> bool:
    return is_plain_sum(node) and argument(node, "dim") == [0]


def is_plain_norm(given: dict[str, Any]) -> bool:
    """Whether the arguments of `norm_forward` are for one axis, one member and a fixed epsilon."""
    is_fixed = not any(isinstance(given[name], Node) for name in ("eps", "members"))
    return is_fixed and given["axes"] == given["members"] == 1


def like_terms(add: Node) -> list[Node]:
    """The two terms of a row-major sum, if both have its shape and dtype; otherwise none."""
    terms, result = [term for term in add.all_input_nodes if is_tensor(term)], tensor(add)
    is_plain = len(terms) == 2 and not add.kwargs and result.ndim and is_row_major(result)
    are_alike = (
        tensor(term).dtype == result.dtype and same_shape(tensor(term).shape, result.shape)
        for term in terms
    )
    return terms if is_plain and all(are_alike) else []


def calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]
