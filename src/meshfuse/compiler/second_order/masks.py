"""The masks of a graph's dropouts as further results, so that a replay drops the same elements.

Backward keeps those masks in any case. The rules never move or merge a random draw, so the dropouts
that are left after them are in the same order as before.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import Call, call_named
from meshfuse.graph.transforms import transformed_calls
from meshfuse.graph.values import example, is_tensor, tensor, traced_number


def chance(dropout: Call) -> float | Node:
    given: float | Node = dropout.argument(1, "p", default=0.5)
    return given


def dropouts(module: GraphModule) -> list[Call]:
    """Those that draw a mask, which the graph can return."""
    calls = (call_named(node, "dropout") for node in module.graph.nodes)
    transformed = transformed_calls(module.graph)
    return [
        call
        for call in calls
        if call and is_tensor(call.node) and call.node not in transformed and not call.in_place
        if call.argument(2, "training", "train", default=True) is True
        and traced_number(chance(call))
    ]


def with_masks(module: GraphModule) -> tuple[GraphModule, list[bool]]:
    """A copy that returns the masks last, and for each whether backward keeps it."""
    module = internals.copy_captured(module)
    graph, masks, is_saved = module.graph, [], []
    for call in dropouts(module):
        node, value = call.node, tensor(call.node)
        mask = internals.run_on_examples(torch.isnan, [value], value)
        with graph.inserting_before(node):
            both = graph.call_function(torch.native_dropout, (call.first, chance(call), True))
            parts = [graph.call_function(operator.getitem, (both, at)) for at in (0, 1)]
        for new, like in zip((both, *parts), ((value, mask), value, mask), strict=True):
            new.meta = node.meta | {"example_value": like}
        node.replace_all_uses_with(parts[0])
        graph.erase_node(node)
        masks.append(parts[1])
        is_saved.append(example(parts[0]).requires_grad)
    output = graph.output_node()
    output.args = ((*internals.tree_leaves(output.args), *masks),)
    module.recompile()
    return module, is_saved
