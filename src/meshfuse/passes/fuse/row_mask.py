"""attention: a mask that is the same for every key only keeps or drops whole rows.

    attention(q, k, v, keep.expand(..., keys))   ->   attention(q, k, v) * keep

PyTorch's fused kernels refuse such a mask, and it then computes every step in float32. In
transformers 5.17, every encoder that is compiled without padding makes one.
Near miss: a mask of numbers, or one that varies along the keys.
"""

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.values import is_tensor, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.passes.checks import require_regular
from meshfuse.passes.context import Context

_NAME = "scaled_dot_product_attention"
_MASK = 3  # its position among the arguments


def unmask_attention(node: Node, context: Context) -> str | None:
    call = call_named(node, _NAME)
    mask = call and call.argument(_MASK, "attn_mask")
    if not (call and mask and is_tensor(node) and is_tensor(mask)):
        return None
    result, given = tensor(node), tensor(mask)
    is_expanded = given.ndim >= 2 and internals.known_true(given.stride(-1) == 0)
    if not (is_expanded and given.dtype == torch.bool and given.numel()):
        return None
    if call.argument(5, "is_causal"):
        return None
    require_regular(node)
    others = [
        user
        for user in call.argument(0, "query").users
        if user is not node and call_named(user, _NAME)
    ]
    if others and call.argument(4, "dropout_p"):  # PyTorch 2.11 merges equal fused calls
        raise Decline("another call has the same queries, and would then draw the same dropout")
    context.require_gain(
        result.is_cuda and result.element_size() == 2, "it pays in half precision on a GPU only"
    )
    if len(node.args) > _MASK:
        node.update_arg(_MASK, None)
    else:
        node.update_kwarg("attn_mask", None)
    editor, readers = context.editor, list(node.users)
    keep = editor.emit(node, "narrow", mask, -1, 0, 1)
    may_change = editor.effects.is_callers(mask) or editor.effects.write_between(mask, node)
    if result.requires_grad and may_change:  # eager's backward does not read the mask
        keep = editor.emit(node, snapshot, keep, result.dtype)
    masked = editor.emit(node, "mul", node, keep, like=result)
    kept = editor.emit(node, "contiguous", masked, like=result)  # as with the mask
    masked.prepend(node)
    for reader in readers:
        reader.replace_input_with(node, kept)
    return "moved the mask to the result"
