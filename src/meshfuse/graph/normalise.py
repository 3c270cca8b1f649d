"""Edits that change no value and let the rules see a program's data flow."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import Call, as_call, call_named
from meshfuse.graph.transforms import transformed_calls
from meshfuse.graph.values import example, is_row_major, is_tensor, same_shape, storages, tensor

_CONVERSIONS = ("to", "type_as", "contiguous", "float", "half", "bfloat16", "double", "long", "int")


def _returns_its_input(call: Call) -> bool:
    if call.name == "dropout":
        if any(user.op == "output" for user in call.node.users):
            return False  # it is traced as a copy, which has to get the writes that follow
        chance = call.argument(1, "p", default=0.5)
        if isinstance(chance, Node):  # a module's float under dynamic=True; comparing adds a guard
            chance = example(chance)
            if internals.size_hint(chance) != 0:
                chance = 0.5
        return call.argument(2, "training", "train") is False or bool(chance == 0)
    return (
        call.name in _CONVERSIONS
        and tensor(call.node).dtype == tensor(call.first).dtype
        and storages(call.node) == storages(call.first)
    )


def _restore_linear(node: Node) -> None:
    """`addmm(b, x.view(-1, n), w).view(..., m)`, as in GPT-2, is what `linear` does inside."""
    matmul, rows = node.prev, node.prev.prev  # in a row, so no write or mode comes between
    after, before = (call_named(each, "view", "reshape") for each in (node, rows))
    if not (after and before and call_named(matmul, "addmm") and is_tensor(x := before.first)):
        return
    if after.first is not matmul or len(matmul.users) + len(rows.users) > 2 or matmul.kwargs:
        return
    bias, left, weight = matmul.args[:3]
    if left is not rows or len(matmul.args) > 3 or not is_row_major(given := tensor(x)):
        return
    depth, width = tensor(weight).shape
    lead, result = given.shape[:-1], tensor(node)
    shapes = (given, [*lead, depth]), (tensor(bias), [width]), (result, [*lead, width])
    if not lead or not all(same_shape(value.shape, shape) for value, shape in shapes):
        return
    if (given.dtype, result.dtype) != (tensor(rows).dtype, tensor(matmul).dtype):
        return  # a view of the bits
    with node.graph.inserting_before(node):
        turned = node.graph.call_method("t", (weight,))
        linear = node.graph.call_function(F.linear, (x, turned, bias))
    columns = internals.run_on_examples(torch.t, [tensor(weight)], given)
    turned.meta = matmul.meta | {"example_value": columns}
    linear.meta = matmul.meta | {"example_value": result}
    node.replace_all_uses_with(linear)
    for each in (node, matmul, rows):
        node.graph.erase_node(each)


def normalise(module: GraphModule) -> None:
    """Drop inactive dropout and idle conversions; after `x.add_(y)`, read its result, not x."""
    transformed = transformed_calls(module.graph)
    for node in list(module.graph.nodes):
        call = None if node in transformed else as_call(node)
        if call is None or not is_tensor(node) or not is_tensor(source := call.first):
            continue
        if _returns_its_input(call):
            # The output keeps its own node: Dynamo may expect two results where eager has one.
            node.replace_all_uses_with(source, lambda user: user.op != "output")
            if not node.users:
                module.graph.erase_node(node)
        elif call_named(source, "addmm") and not call.in_place:
            _restore_linear(node)
        elif call.in_place and source.op != "placeholder":
            for user in [user for user in source.users if user > node]:
                user.replace_input_with(source, node)
