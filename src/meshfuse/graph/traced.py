"""Adding calls to a graph that autograd has traced, whose nodes each hold a fake value."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.values import example, is_tensor, tensors_in

CAST = torch.ops.prims.convert_element_type.default


def evaluate(node: Node) -> Node:
    """Give `node` the value that its arguments now lead to."""
    values = list(map_arg(node.args, example))
    assert callable(node.target)
    with torch.no_grad():
        value = internals.run_on_examples(node.target, values, next(tensors_in(values)))
    node.meta["val"] = value
    node.meta.pop("eager_input_vals", None)
    return node


def emit(before: Node, target: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta.update(
        {key: before.meta[key] for key in ("stack_trace", "custom") if key in before.meta}
    )
    return evaluate(node)


def maker(node: Node) -> Node:
    """Follow views and `getitem`s back to the call or the input that owns `node`'s memory."""
    while node.target is operator.getitem or internals.returns_a_view(node.target):
        node = node.all_input_nodes[0]
    return node


def viewed(node: Node) -> Node:
    """The tensor that `node` views. Unlike `maker`, this stops at one of a call's results."""
    owner, chain = maker(node), [node]
    while chain[-1] is not owner:
        chain.append(chain[-1].all_input_nodes[0])
    return next(filter(is_tensor, reversed(chain)), owner)


def replay(view: Node, known: dict[Node, Any]) -> Any:
    """Compute the fake value of `view` again, from the tensor that it views.

    The value that the node holds may be stale: it can lie in a copy that has since been removed.
    """
    whole, pending = viewed(view), []
    known.setdefault(whole, example(whole))
    node = view
    while node not in known:
        pending.append(node)
        node = node.all_input_nodes[0]
    for node in reversed(pending):
        arguments = map_arg((node.args, node.kwargs), lambda at: known.get(at, example(at)))
        known[node] = internals.view_again(node.target, *arguments, near=known[whole])
    return known[view]


def _place(node: Node) -> object:
    is_item = node.target is operator.getitem
    return (_place(node.all_input_nodes[0]), node.args[1]) if is_item else node


def memory(node: Node) -> object:
    """A key that is equal for two nodes if and only if both view the same tensor."""
    return _place(viewed(node))
