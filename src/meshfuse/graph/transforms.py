"""The regions of a graph that run under `torch.func` or forward-mode AD.

Dynamo inlines `vmap(f)(x)` as the calls of `f`, between one call that opens a level and one that
closes it. Inside, a tensor may stand for a batch or carry a tangent, so no rule may touch a call.
What the region returns is plain again, and the rules work on the rest of the graph.
"""

import re

from torch.fx import Graph, Node

from meshfuse.graph.calls import target_name

_OPENS = re.compile(r"_(vmap|grad|jvp)_increment_nesting|_enter_dual_level")
_CLOSES = re.compile(r"_(vmap|grad|jvp)_decrement_nesting|_exit_dual_level")
# These wrap and unwrap tensors, or set a state that the region restores. None writes to a tensor.
_BOOKKEEPING = re.compile(
    r"_(add|remove)_batch_dim|_(un)?wrap_for_grad|_(make|unpack)_dual|_autograd_grad"
    r"|_set_tensor_requires_grad|set_inplace_requires_grad_allowed|_set_fwd_grad_enabled"
    r"|(lazy|_maybe)_load_decompositions|_saved_tensors_hooks_(en|dis)able"
)


def is_bookkeeping(node: Node) -> bool:
    name = target_name(node)
    return any(pattern.fullmatch(name) for pattern in (_OPENS, _CLOSES, _BOOKKEEPING))


def transformed_calls(graph: Graph) -> dict[Node, Node]:
    """Map each call inside a region to the call that opens the outermost region around it."""
    inside: dict[Node, Node] = {}
    opened: list[Node] = []
    for node in graph.nodes:
        if node.op.startswith("call"):
            if _OPENS.fullmatch(name := target_name(node)):
                opened.append(node)
            if opened:
                inside[node] = opened[0]
                if _CLOSES.fullmatch(name):
                    opened.pop()
    return inside
