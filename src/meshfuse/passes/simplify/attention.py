"""attention, spelled out: two matmuls around a softmax become one kernel, in inference.

    softmax(q @ kT * s + mask) @ v   ->   scaled_dot_product_attention(q, kT.mT, v, mask, scale=s)

Inductor's own patterns know a few exact spellings; this takes any permutations of the operands,
and scales on them or on the scores. The scores are never rounded, and never reach memory.
A query that sees no key gets NaN, as in the program, unless the program zeroes such weights.
Near miss: weights that are also returned, and so have to be written out.
"""

import math
import operator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.matmuls import (
    Matmul,
    as_copy,
    as_matmul,
    as_permutation,
    as_scale,
    is_copying_reshape,
)
from meshfuse.graph.recognise.spellings import as_add, functional, uncast
from meshfuse.graph.values import elements, same_shape, same_size, tensor
from meshfuse.passes.context import Context

_RANK = 4  # batch, head, position, feature
_HALVES = (torch.float16, torch.bfloat16)
_MAX_GPU_WIDTH = 256
# The kernels multiply a score by log2(e), which would turn a mask of finfo.min into -inf.
_HUGE = 1e30
# With fewer keys than a vector holds and no mask, the CPU's kernel turns a row of NaN into zeros.
_CPU_VECTOR = 16


@dataclass
class _Walk:
    """What has been passed on the way back from the softmax."""

    effects: Effects
    members: list[Node] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    zeroes_nan: bool = False

    def past_casts(self, node: Node) -> Node:
        while source := uncast(node, self.effects):
            self.members.append(node)
            node = source
        return node

    def past_scales(self, node: Node) -> Node:
        while len(node.users) == 1 and (scale := as_scale(node, self.effects)):
            if isinstance(scale.by, Node) or scale.by < 0:
                break
            self.members.append(node)
            self.factors.append(1 / scale.by if scale.divides else scale.by)
            node = scale.source
        return node

    def matmul(self, node: Node) -> Matmul | None:
        matmul = as_matmul(node, self.effects)
        if matmul is None or matmul.is_einsum:
            return None
        self.members.append(node)
        return matmul if all(tensor(n).ndim == _RANK for n in matmul.operands) else None


def _scores(logits: Node, effects: Effects) -> tuple[Matmul, Node | None, _Walk] | None:
    """The matmul that the softmax reads, and the mask that is added on the way."""
    start = _Walk(effects)
    logits = start.past_casts(logits)
    terms = as_add(logits, effects)
    for scores, mask in (terms, terms[::-1]) if terms else [(logits, None)]:
        walk = _Walk(effects, start.members + [logits] * bool(terms))
        if matmul := walk.matmul(walk.past_scales(scores)):
            return matmul, mask, walk
    return None


def _zeroes_nan(node: Node, weights: Node, effects: Effects) -> bool:
    """where(isnan(weights), 0, weights): how exporters write a query that sees no key."""
    call = functional(node, effects, "where")
    if call is None or node.args[1:] != (0, weights) or not isinstance(call.first, Node):
        return False
    test = functional(call.first, effects, "isnan")
    return test is not None and test.first is weights


def _weighted_sum(weights: Node, walk: _Walk) -> Matmul | None:
    walk.members.append(weights)
    for user in weights.users:
        if _zeroes_nan(user, weights, walk.effects):
            walk.members.append(user.all_input_nodes[0])
            walk.zeroes_nan = True
            return _weighted_sum(user, walk)
        if uncast(user, walk.effects) is weights:
            return _weighted_sum(user, walk)
        if (matmul := walk.matmul(user)) and matmul.operands[0] is weights:
            return matmul
    return None


def _kernels_are_restricted(node: Node) -> bool:
    """Whether `sdpa_kernel` is in force. The kernels that it allows may refuse this call."""
    names = (getattr(other.target, "__name__", "") for other in node.graph.nodes)
    return not torch.backends.cuda.math_sdp_enabled() or "_sdpa_kernel" in names


def _check(operands: list[Node], mask: Node | None, matmuls: list[Node], context: Context) -> None:
    q, keys, v = map(tensor, operands)
    scores, result = map(tensor, matmuls)
    if result.requires_grad:
        raise Decline("it needs a gradient, so it is left to PyTorch's own patterns")
    if _kernels_are_restricted(matmuls[0]):
        raise Decline("the program restricts PyTorch's attention kernels")
    if not elements(scores.shape) or not elements(result.shape) or not elements(q.shape):
        raise Decline("it is empty, or a size depends on the data")
    if not all(same_shape(t.shape[:2], result.shape[:2]) for t in (q, keys, v)):
        raise Decline("its operands are broadcast over the batch or the heads")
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
    if torch.finfo(tensor(mask).dtype).max > _HUGE:  # keeps the order, and -inf
        quarter = editor.emit(anchor, operator.mul, mask, 0.25)
        mask = editor.emit(
            anchor, torch.maximum, mask, editor.emit(anchor, operator.sub, quarter, _HUGE)
        )
    missing = _RANK - tensor(mask).ndim
    return editor.emit(anchor, operator.getitem, mask, (None,) * missing) if missing else mask


def _emit_no_mask(editor: Editor, anchor: Node, keys: Node) -> Node | None:
    if not tensor(keys).is_cpu or internals.known_true(tensor(keys).shape[-1] >= _CPU_VECTOR):
        return None
    return editor.emit(anchor, "new_zeros", keys, [1, 1, 1, editor.emit(anchor, "size", keys, -1)])


def _emit_zeroed_nan(editor: Editor, anchor: Node, result: Node, values: Node) -> Node:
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
    return result, list(range(_RANK))


def fuse_attention(node: Node, context: Context) -> str | None:
    editor, effects = context.editor, context.editor.effects
    call = functional(node, effects, "softmax", "_softmax")
    if call is None or tensor(node).ndim != _RANK or call.argument(1, "dim") not in (-1, _RANK - 1):
        return None
    if (found := _scores(call.first, effects)) is None:
        return None
    first, mask, walk = found
    if (second := _weighted_sum(node, walk)) is None:
        return None
    operands = [*map(walk.past_scales, first.operands), second.operands[1]]
    inputs = operands if mask is None else [*operands, mask]
    members = set(walk.members)
    is_private = all(members.issuperset(member.users) for member in members - {second.node})
    if not members.isdisjoint(inputs) or not is_private:
        raise Decline("its scores or weights are read elsewhere too")
    if not same_shape(tensor(node).shape, tensor(first.node).shape):
        raise Decline("its mask adds to the axes of the scores")
    _check(operands, mask, [first.node, second.node], context)
    if any(tensor(m).is_floating_point() and tensor(m).itemsize == 1 for m in members):
        raise Decline("its scores or weights are quantised on the way")
    anchor = second.node
    for member in members:
        editor.check_movable(member, anchor, [*inputs, *members])

    q, keys, v = operands
    arguments = q, editor.emit(anchor, "transpose", keys, -1, -2), v
    if mask is None:
        bias = _emit_no_mask(editor, anchor, keys)
    else:
        bias = _emit_mask(editor, anchor, mask, walk.zeroes_nan)
    fused = editor.emit(anchor, F.scaled_dot_product_attention, *arguments, bias)
    fused.kwargs = {"scale": float(math.prod(walk.factors))}
    if walk.zeroes_nan:
        fused = _emit_zeroed_nan(editor, anchor, fused, v)
    old, order = _layout_that_is_read(anchor, effects)
    permuted = editor.emit(anchor, "permute", fused, order)
    editor.replace((old, editor.emit(anchor, "contiguous", permuted)))
    return f"took in {len(walk.factors)} scales and {'no' if mask is None else 'a'} mask"
