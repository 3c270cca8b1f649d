"""After autograd: results that are apart in eager stay apart.

    return layer_norm(x), layer_norm(x)

PyTorch merges equal calls, except those whose result is returned. It overlooks a call with several
results, as most of ours are, so a write to one of the two would change the other, or what backward
keeps. Each taking of the merged result still has a fake value of its own, which tells them apart.
Near miss: one result and a view of it, which share their memory in eager too.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.traced import emit, memory, viewed
from meshfuse.graph.values import is_tensor, tensor


def separate_results(module: GraphModule) -> None:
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
    if copies:
        module.recompile()
