"""Looking through views and replacing calls, for the passes of this folder."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from meshfuse import internals
from meshfuse.graph.traced import CAST, emit
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.ops.matmul import matmul_backward, matmul_forward

aten = torch.ops.aten

VIEWS = (aten.view.default, aten.reshape.default)


def without_views(node: Node) -> Node:
    while node.target in VIEWS:
        node = node.all_input_nodes[0]
    return node


def output_of(node: Node) -> tuple[Node, int] | None:
    """The call, and the position among its results, that `node` is a view of."""
    node = without_views(node)
    if node.target is operator.getitem and isinstance(position := node.args[1], int):
        return node.all_input_nodes[0], position
    return None


def replace(old: Node, new: Node, shaped_like: Node) -> None:
    if shaped_like.target in VIEWS:
        new = emit(old, aten.reshape.default, new, shaped_like.args[1])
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
    return node.target is CAST and node.args[1] == torch.float32


def calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]
