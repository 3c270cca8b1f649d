"""Attention that is spelled out becomes `scaled_dot_product_attention`, in inference.

Inductor's own patterns know a few exact spellings; this takes any permutations of the operands,
and scales on them or on the scores. The scores are never rounded, and never reach memory.
A query that sees no key gets NaN, as in the program, unless the program zeroes such weights.
"""

import math
import operator

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.attention import RANK, Attention
from meshfuse.graph.recognise.matmuls import as_copy, as_permutation, is_copying_reshape
from meshfuse.graph.recognise.spellings import functional
from meshfuse.graph.values import elements, same_shape, same_size, tensor
from meshfuse.ops.masked_attention import moderate_bias
from meshfuse.passes.context import Context

_HALVES = (torch.float16, torch.bfloat16)
_MAX_GPU_WIDTH = 256
# With fewer keys than a vector holds and no mask, the CPU's kernel turns a row of NaN into zeros.
_CPU_VECTOR = 16


def takes(found: Attention) -> bool:
    """Whether it is spelled with two `@` on four axes, and with no mask or one that is added."""
    q, k, v, result = (operand.order for operand in (*found.operands, found.result))
    is_plain = q == v == result == list(range(RANK)) and k == [0, 1, 3, 2]
    return is_plain and found.scores is not None and (not found.mask or found.mask.kind == "add")


def _check(operands: list[Node], mask: Node | None, matmuls: list[Node], context: Context) -> None:
    q, keys, v = map(tensor, operands)
    scores, result = map(tensor, matmuls)
    if result.requires_grad:
        raise Decline("it needs a gradient, so it is left to PyTorch's own patterns")
    if not elements(scores.shape) or not elements(result.shape) or not elements(q.shape):
        raise Decline("it is empty, or a size depends on the data")
    others = [keys, v, scores, result, *([] if mask is None else [tensor(mask)])]
    if any((t.dtype, t.device) != (q.dtype, q.device) for t in others):
        raise Decline("its operands and its mask are not of one dtype")
    if mask is not None:
        shape = tensor(mask).shape
        if not shape or not same_size(shape[-1], scores.shape[-1]):
            raise Decline("its mask does not have an entry for each key")
    steps = internals.size_hints([q.stride(-1), keys.stride(-2), v.stride(-1)])
    width, value_width = internals.size_hints([q.shape[-1], v.shape[-1]])
    suits_gpu = q.dtype in _HALVES and width % 8 == 0 and width <= _MAX_GPU_WIDTH
    context.require_gain(
        steps == (1, 1, 1) and width == value_width and (q.is_cpu or suits_gpu),
        "PyTorch has no faster kernel for this dtype, width and layout",
    )


def _emit_mask(editor: Editor, anchor: Node, mask: Node, zeroes_nan: bool) -> Node:
    if not zeroes_nan:  # the kernels give zeros for a row of -inf, and NaN for a row of NaN
        is_blind = editor.emit(anchor, "all", editor.emit(anchor, "isneginf", mask), -1, True)
        mask = editor.emit(anchor, "masked_fill", mask, is_blind, math.nan)
    mask = editor.emit(anchor, moderate_bias, mask)
    missing = RANK - tensor(mask).ndim
    return editor.emit(anchor, operator.getitem, mask, (None,) * missing) if missing else mask


def _emit_no_mask(editor: Editor, anchor: Node, keys: Node) -> Node | None:
    if not tensor(keys).is_cpu or internals.known_true(tensor(keys).shape[-1] >= _CPU_VECTOR):
        return None
    return editor.emit(anchor, "new_zeros", keys, [1, 1, 1, editor.emit(anchor, "size", keys, -1)])


def emit_zeroed_nan(editor: Editor, anchor: Node, result: Node, values: Node) -> Node:
    """What zeroing the weights' NaN does to the result. NaN that comes from `values` stays."""
    is_clean = editor.emit(anchor, "all", editor.emit(anchor, "isfinite", values), -2, True)
    from_weights = editor.emit(
        anchor, "logical_and", editor.emit(anchor, "isnan", result), is_clean
    )
    return editor.emit(anchor, torch.where, from_weights, 0.0, result)


def _layout_that_is_read(result: Node, effects: Effects) -> tuple[Node, list[int]]:
    """The node to replace, and the order of its axes.

    PyTorch's kernels write the heads side by side. If the program's next step copies them into that
    layout, the copy is replaced too.
    """
    user = sole_user(result)
    is_reshape = user is not None and functional(user, effects, "reshape") is not None
    if user and is_reshape and same_shape(tensor(user).shape, tensor(result).shape):
        user = sole_user(user)
    permutation = as_permutation(user, effects) if user else None
    reader = sole_user(user) if user and permutation else None
    if user and permutation and reader and effects.same_mode(result, user):
        is_copy = as_copy(reader, effects) and tensor(reader).is_contiguous()
        if is_copy or is_copying_reshape(reader, effects):
            return user, permutation[1]
    return result, list(range(RANK))


def rewrite(found: Attention, context: Context) -> str:
    editor, effects, anchor = context.editor, context.editor.effects, found.result.node
    operands, mask = [each.node for each in found.operands], found.mask and found.mask.node
    assert found.scores is not None
    _check(operands, mask, [found.scores, anchor], context)
    q, keys, v = operands
    arguments = q, editor.emit(anchor, "transpose", keys, -1, -2), v
    if mask is None:
        bias = _emit_no_mask(editor, anchor, keys)
    else:
        bias = _emit_mask(editor, anchor, mask, found.zeroes_nan)
    fused = editor.emit(anchor, F.scaled_dot_product_attention, *arguments, bias)
    fused.kwargs = {"scale": found.scale}
    if found.zeroes_nan:
        fused = emit_zeroed_nan(editor, anchor, fused, v)
    old, order = _layout_that_is_read(anchor, effects)
    permuted = editor.emit(anchor, "permute", fused, order)
    editor.replace((old, editor.emit(anchor, "contiguous", permuted)))
    return f"took in {found.scales} scales and {'no' if mask is None else 'a'} mask"
