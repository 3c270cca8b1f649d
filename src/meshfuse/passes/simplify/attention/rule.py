"""Which of the two rewrites a piece of attention gets."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import Node

from meshfuse.graph.calls import target_name
from meshfuse.graph.decisions import Decline
from meshfuse.graph.recognise.attention import Attention, as_attention, varies_by_pair
from meshfuse.graph.recognise.masks import origin
from meshfuse.graph.values import tensor
from meshfuse.passes.context import Context, each_call
from meshfuse.passes.simplify.attention import dense, sparse


def _kernels_are_restricted(nodes: Iterable[Node]) -> bool:
    """Whether `sdpa_kernel` is in force. The kernels that it allows may refuse our call."""
    return not torch.backends.cuda.math_sdp_enabled() or "_sdpa_kernel" in map(target_name, nodes)


def _may_be_sparse(found: Attention) -> bool:
    return found.mask is not None and varies_by_pair(found.mask.node)


def _fuse(found: Attention, seconds: dict[Node, float], context: Context) -> str:
    editor = context.editor
    for member in found.members:
        editor.check_movable(member, found.result.node, [*found.inputs, *found.members])
    if found.mask and _may_be_sparse(found):
        try:
            return sparse.rewrite(found, seconds[origin(found.mask.node, editor.effects)], context)
        except Decline:
            if not dense.takes(found) or tensor(found.result.node).requires_grad:
                raise
    return dense.rewrite(found, context)


def fuse_attention(context: Context) -> None:
    """All layers that read a mask share its plan, so their work is added up first."""
    effects, seconds = context.editor.effects, defaultdict[Node, float](float)
    candidates: dict[Node, Attention] = {}

    def recognise(node: Node, _: Context) -> None:
        found = as_attention(node, effects)
        if found and (_may_be_sparse(found) or dense.takes(found)):
            candidates[node] = found
            if found.mask:
                seconds[origin(found.mask.node, effects)] += sparse.dense_seconds(found)

    def fuse(node: Node, _: Context) -> str | None:
        found = candidates.get(node)
        if found and not all(each.users for each in found.inputs):
            found = as_attention(node, effects)  # it read an earlier attention, now replaced
        if found and is_restricted:
            raise Decline("the program restricts PyTorch's attention kernels")
        return _fuse(found, seconds, context) if found else None

    each_call(recognise)(context)
    is_restricted = _kernels_are_restricted(context.editor.nodes())
    each_call(fuse)(context)
