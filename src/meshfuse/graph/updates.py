"""The calls of a functional graph that Inductor may turn back into writes to an operand.

They are the scatters, and the wrappers that AOTAutograd puts around a custom operator or a Triton
kernel that writes to its arguments.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.traced import emit
from meshfuse.graph.values import example, is_tensor, tensor
from meshfuse.ops.copies import opaque_copy, strided_copy

SCATTERS = frozenset(
    ("aten", name)
    for name in """
        index_put _unsafe_index_put slice_scatter select_scatter diagonal_scatter as_strided_scatter
    """.split()
)


def is_scatter(node: Node) -> bool:
    return internals.operator_name(node.target) in SCATTERS


def written_operands(call: Node, kwargs: Any = None) -> dict[Any, Any]:
    """The operands that `call` may write to, each under the key of its new value in the result.

    A scatter has a single result, whose key is None. If `kwargs` is given, it is read in the place
    of the call's own.
    """
    if is_scatter(call):
        return {None: call.args[0]}
    kwargs = kwargs or call.kwargs
    if internals.wraps_writing_operator(call.target):
        return dict(enumerate(kwargs["_all_bases"], len(example(call)) - len(kwargs["_all_bases"])))
    if internals.wraps_triton_kernel(call.target):
        names: Any = call.kwargs["tensors_to_clone"]  # the traced arguments have no strings
        return {name: kwargs["kwargs"][name] for name in names}
    return {}


def earlier_version(node: Node) -> Node | None:
    """The tensor in whose memory Inductor may compute `node`."""
    if node.target is operator.getitem:
        return written_operands(node.all_input_nodes[0]).get(node.args[1])
    return written_operands(node).get(None)


def read_operands(call: Node, kwargs: Any = None) -> dict[Any, Any]:
    """The operands that `call` only reads: by position for a scatter, and otherwise by name."""
    if is_scatter(call):
        return dict(enumerate(call.args[1:], 1))
    kwargs = kwargs or call.kwargs
    if internals.wraps_triton_kernel(call.target):
        return {k: v for k, v in kwargs["kwargs"].items() if k not in kwargs["tensors_to_clone"]}
    return {name: value for name, value in kwargs.items() if name != "_all_bases"}


def copy_read_operands(call: Node, keys: Iterable[Any], needs_copy: Callable[[Node], bool]) -> None:
    """Replace the `read_operands` with these keys by copies that Inductor cannot remove."""

    def copied(operand: Node) -> Node:
        if not (is_tensor(operand) and needs_copy(operand)):
            return operand
        if is_scatter(call):
            return emit(call, opaque_copy, operand, tensor(operand).dtype)
        return emit(call, strided_copy, operand)  # a kernel may have been told the strides

    for key in keys:
        new = map_arg(read_operands(call)[key], copied)
        if is_scatter(call):
            call.update_arg(key, new)
        elif internals.wraps_triton_kernel(call.target):
            operands: Any = call.kwargs["kwargs"]
            call.update_kwarg("kwargs", {**operands, key: new})
        else:
            call.update_kwarg(key, new)
