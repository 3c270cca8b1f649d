"""Which of the two rewrites a piece of attention gets."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch
from torch.fx import Node

from meshfuse.graph.calls import target_name
from meshfuse.graph.decisions import Decline
from meshfuse.graph.recognise.attention import Attention, as_attention, varies_by_pair
from meshfuse.graph.recognise.masks import origin
from meshfuse.graph.values import tensor
from meshfuse.passes.context import Context, each_call
from meshfuse.passes.simplify.attention import dense, sparse


def _kernels_are_restricted(node: Node) -> bool:
    """Whether `sdpa_kernel` is in force. The kernels that it allows may refuse our call."""
    names = map(target_name, node.graph.nodes)
    return not torch.backends.cuda.math_sdp_enabled() or "_sdpa_kernel" in names


def _may_be_sparse(found: Attention) -> bool:
    return found.mask is not None and varies_by_pair(found.mask.node)


def _fuse(seconds: dict[Node, float], node: Node, context: Context) -> str | None:
    editor = context.editor
    found = as_attention(node, editor.effects)
    if found is None or not (_may_be_sparse(found) or dense.takes(found)):
        return None
    if _kernels_are_restricted(node):
        raise Decline("the program restricts PyTorch's attention kernels")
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
    for node in context.editor.nodes():
        with suppress(Decline):  # the second round reports it
            if (found := as_attention(node, effects)) and found.mask:
                seconds[origin(found.mask.node, effects)] += sparse.dense_seconds(found)
    each_call(partial(_fuse, seconds))(context)
