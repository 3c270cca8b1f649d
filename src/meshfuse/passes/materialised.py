"""Which tensors are in memory whatever we do.

Inductor fuses pointwise work with its neighbours and our kernels cannot, so taking a pass into a
kernel saves something only between tensors that are written out anyway.
"""

import operator

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.values import is_tensor, storages
from meshfuse.ops.contraction import contraction
from meshfuse.ops.dense_layers import dense_layers
from meshfuse.ops.masked_attention import masked_attention
from meshfuse.ops.mlp import mlp
from meshfuse.ops.norm import norm
from meshfuse.ops.projection import project
from meshfuse.ops.shared_input_linears import shared_input_linears
from meshfuse.ops.sum_terms import sum_terms

_VIEWS = ("expand", "view", "reshape", "flatten")
_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "scaled_dot_product_attention")
_OUR_MATMULS = (
    mlp,
    project,
    sum_terms,
    shared_input_linears,
    contraction,
    masked_attention,
    dense_layers,
)


def _maker(node: Node) -> Node:
    """Look through a `getitem` to the call that has several results."""
    is_item = node.target is operator.getitem and not is_tensor(node.all_input_nodes[0])
    return node.all_input_nodes[0] if is_item else node


def is_matmul(node: Node) -> bool:
    """Whether `node` comes from a matmul, fused or not."""
    return _maker(node).target in _OUR_MATMULS or call_named(node, *_MATMULS) is not None


def comes_from_memory(node: Node, *, strided: bool = False) -> bool:
    """Whether no pointwise work computes `node`. With `strided` it may be any view of such."""
    if strided:
        viewed = next((n for n in node.all_input_nodes if storages(n) & storages(node)), None)
        call = call_named(node, "add", "sub", "mul", "div", "relu")  # in place
        if viewed is not None and call is None:
            return comes_from_memory(viewed, strided=True)
    elif (view := call_named(node, *_VIEWS)) is not None:
        return comes_from_memory(view.first)
    return not node.op.startswith("call") or _maker(node).target is norm or is_matmul(node)


def _is_attended(node: Node) -> bool:
    """Whether `node` is attention or a permutation for it. Attention reads any strides."""
    if call_named(node, "permute", "transpose"):
        return any(map(_is_attended, node.users))
    return node.target is masked_attention or bool(call_named(node, "scaled_dot_product_attention"))


def goes_to_memory(node: Node) -> bool:
    """Whether `node`, or a view of it, is returned or read by a matmul."""
    return any(
        goes_to_memory(user)
        if call_named(user, *_VIEWS)
        else user.op == "output" or is_matmul(user) or _is_attended(user)
        for user in node.users
    )
