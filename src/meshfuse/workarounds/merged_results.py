"""PyTorch merges equal calls that have several results, even if the program returns both.

    a, b = torch.compile(lambda x: (x.sort().values, x.sort().values))(x)      x needs a gradient
    a.detach().zero_()                                                          b is zero too

Most of our operators have several results, so a write to one result would change the other, or
what backward keeps. Each `getitem` of the merged call still has a fake value of its own. Where two
such values do not share their memory, the later one gets a copy.
Near miss: one result and a view of it, which share their memory in eager too.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.traced import emit, memory, viewed
from meshfuse.graph.values import is_tensor, tensor
from meshfuse.passes.context import TracedContext


def separate_results(context: TracedContext) -> None:
    if context.kind != "forward":
        return
    module = context.module
    output: Any = module.graph.output_node()
    takings = {viewed(node) for node in output.all_input_nodes if is_tensor(node)}
    first: dict[object, Node] = {}
    copies: dict[frozenset[int], Node] = {}
    for taking in sorted(node for node in takings if node.target is operator.getitem):
        earlier = first.setdefault(memory(taking), taking)
        storage = frozenset(internals.storage_keys(tensor(taking)))
        if storage != internals.storage_keys(tensor(earlier)):
            if storage not in copies:
                copies[storage] = emit(taking, torch.ops.aten.clone.default, earlier)
            taking.replace_all_uses_with(copies[storage])
            module.graph.erase_node(taking)
            context.note(taking, "copied a result that PyTorch had merged with another")
