"""Edits that change no value and let the rules see a program's data flow."""

from torch.fx import GraphModule, Node

from meshfuse import torch_internals
from meshfuse.graph.calls import Call, as_call
from meshfuse.graph.values import example, is_tensor, storages, tensor

_CONVERSIONS = ("to", "type_as", "contiguous", "float", "half", "bfloat16", "double", "long", "int")


def _returns_its_input(call: Call) -> bool:
    if call.name == "dropout":
        if any(user.op == "output" for user in call.node.users):
            return False  # it is traced as a copy, which has to get the writes that follow
        chance = call.argument(1, "p", default=0.5)
        if isinstance(chance, Node):  # a module's float under dynamic=True; comparing adds a guard
            chance = example(chance)
            if torch_internals.size_hint(chance) != 0:
                chance = 0.5
        return call.argument(2, "training", "train") is False or bool(chance == 0)
    return (
        call.name in _CONVERSIONS
        and tensor(call.node).dtype == tensor(call.first).dtype
        and storages(call.node) == storages(call.first)
    )


def normalise(module: GraphModule) -> None:
    """Drop inactive dropout and idle conversions; after `x.add_(y)`, read its result, not x."""
    for node in list(module.graph.nodes):
        call = as_call(node)
        if call is None or not is_tensor(node) or not is_tensor(source := call.first):
            continue
        if _returns_its_input(call):
            # The output keeps its own node: Dynamo may expect two results where eager has one.
            node.replace_all_uses_with(source, lambda user: user.op != "output")
            if not node.users:
                module.graph.erase_node(node)
        elif call.in_place and source.op != "placeholder":
            for user in [user for user in source.users if user > node]:
                user.replace_input_with(source, node)
