"""Attention under a mask that may be sparse reads only the keys that a mask plan lists.

Nothing is known of the mask's values here. The plan counts them in each call, and leaves a mask
that turns out dense to PyTorch's kernels.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.attention import RANK, Attention, Operand, varies_by_pair
from meshfuse.graph.recognise.bands import Band, as_band
from meshfuse.graph.recognise.masks import Mask, as_flags, origin
from meshfuse.graph.recognise.matmuls import as_copy, as_permutation, rearranged
from meshfuse.graph.recognise.spellings import uncast
from meshfuse.graph.values import Size, elements, is_view, same_shape, same_size, tensor
from meshfuse.kernels.runtime.limits import MAX_HEAD_SIZE, fits_float32_attention
from meshfuse.ops.axes import memory_order
from meshfuse.ops.copies import snapshot
from meshfuse.ops.mask_plan import mask_plan
from meshfuse.ops.masked_attention import masked_attention
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.attention.dense import emit_zeroed_nan

TOO_SMALL = "it is too small to repay a plan of its mask"
_WITH_BACKWARD = 3.5  # times the multiplies of forward


def _shape(operand: Operand) -> list[Size]:
    sizes = (tensor(operand.node).shape[axis] for axis in operand.order)
    return [*[1] * (RANK - len(operand.order)), *sizes]


def _dtype(found: Attention) -> torch.dtype:
    """The wider of those in which the program multiplies."""
    result = found.result.node
    return torch.promote_types(tensor(found.scores or result).dtype, tensor(result).dtype)


def seconds_for(multiplies: int, dtype: torch.dtype, with_backward: bool) -> float:
    """About how long PyTorch's kernels take for attention whose forward has so many multiplies."""
    rate = profit.HALF_ATTENTION_RATE if dtype.itemsize == 2 else profit.ATTENTION_RATE
    return multiplies * (_WITH_BACKWARD if with_backward else 1) / rate


def _multiplies(found: Attention) -> int:
    return 2 * (elements([*_shape(found.result), _shape(found.operands[1])[2]]) or 0)


def dense_seconds(found: Attention) -> float:
    return seconds_for(_multiplies(found), _dtype(found), tensor(found.result.node).requires_grad)


def _is_stable(source: Node, calls: list[Node], anchor: Node, effects: Effects) -> bool:
    """Whether `source`, read at `anchor`, still gives what the `calls` made from it."""
    first, is_one_mode = (
        min(calls, default=anchor),
        all(effects.same_mode(c, anchor) for c in calls),
    )
    return is_one_mode and not any(
        effects.write_between(n, first, anchor) for n in (source, *calls)
    )


def _widened(node: Node, effects: Effects) -> Node | None:
    """What `node` is a cast of, if the cast loses nothing."""
    source, dtype = uncast(node, effects), tensor(node).dtype
    is_exact = source and torch.promote_types(tensor(source).dtype, dtype) == dtype
    return source if is_exact else None


def _peeled(given: Operand, anchor: Node, effects: Effects) -> Operand:
    """The operand before it was widened, and before the keys were transposed."""
    (node, order), calls = given, list[Node]()
    while True:
        permuted = as_permutation(node, effects) if order != sorted(order) else None
        if not (source := permuted[0] if permuted else _widened(node, effects)):
            return Operand(node, order) if _is_stable(node, calls, anchor, effects) else given
        calls.append(node)
        node, order = source, [permuted[1][axis] for axis in order] if permuted else order


def _narrowest(node: Node, effects: Effects) -> torch.dtype:
    """The dtype that is known to hold the values of `node`."""
    source = _widened(node, effects) or rearranged(node, effects)
    is_kept = source and not effects.is_overwritten(node)
    return _narrowest(source, effects) if source and is_kept else tensor(node).dtype


def _is_narrowed(node: Node, dtype: torch.dtype, effects: Effects) -> bool:
    """Whether the program reads `node` only after rounding it to `dtype`."""
    return tensor(node).dtype == dtype or all(
        node in (uncast(user, effects), rearranged(user, effects))
        and _is_narrowed(user, dtype, effects)
        for user in node.users
    )


@dataclass
class _Reading:
    """What the kernels read, and how accurately they multiply."""

    operands: list[Operand]
    dtype: torch.dtype
    parts: int  # see `kernels.attention.tiles.add_weighted`
    max_share: float
    bands: list[Band]  # of the keys and the values, or none


def _is_added(found: Attention) -> bool:
    """Whether the mask is added to the scores, as the one call does with a Boolean mask too."""
    return found.scores is None or (found.mask is not None and found.mask.kind == "add")


def _reading(found: Attention, editor: Editor) -> _Reading:
    effects, anchor, dtype = editor.effects, found.result.node, _dtype(found)
    operands = [_peeled(given, anchor, effects) for given in found.operands]
    dtypes = {_narrowest(operand.node, effects) for operand in operands}
    if dtype.itemsize == 2:
        parts, max_share = 1, profit.HALF_MAX_LISTED_SHARE
    elif len(dtypes) > 1 or dtype in dtypes:
        parts, max_share = 0, profit.MAX_LISTED_SHARE
    else:  # widened. PyTorch multiplies in float32, so we are faster under any mask.
        [dtype], parts, max_share = dtypes, 0, 1.0
        if _is_narrowed(anchor, dtype, effects):
            # The scores' gradients cancel, so they take two parts. In float16 they could underflow.
            parts = (2 if dtype == torch.bfloat16 else 0) if tensor(anchor).requires_grad else 1
    if not _is_added(found):
        max_share = 1.0  # PyTorch's kernels would let a masked key's NaN through
    return _Reading(operands, dtype, parts, max_share, _bands(operands, anchor, effects))


def _bands(operands: list[Operand], anchor: Node, effects: Effects) -> list[Band]:
    q, k, v = operands
    if (
        k.order != list(range(RANK))
        or v.order != k.order
        or not same_size(_shape(q)[1], _shape(k)[1])
    ):
        return []
    keys, values = as_band(k.node, effects), as_band(v.node, effects)
    if not keys or not values or keys.steps != values.steps:
        return []
    is_stable = all(_is_stable(b.table, b.members, anchor, effects) for b in (keys, values))
    is_alike = same_shape(tensor(keys.table).shape, tensor(values.table).shape)
    return [keys, values] if is_stable and is_alike else []


def check_head_size(size: int) -> None:
    if size % 8 or size > MAX_HEAD_SIZE:
        raise Decline(f"a head's size is not a multiple of 8 up to {MAX_HEAD_SIZE}")


def _check_operands(found: Attention) -> None:
    q, k, v = map(_shape, found.operands)
    require_kernels(*(operand.node for operand in found.operands), found.result.node)
    if not elements(q) or not elements(k):
        raise Decline("it is empty, or a size depends on the data")
    if not same_shape(k, v) or not same_size(q[0], k[0]) or int(q[1]) % int(k[1]):
        raise Decline("its keys and values differ in shape, or are shared by the batch")
    check_head_size(int(q[3]))


def _read_mask(found: Attention, effects: Effects) -> tuple[Mask, list[Node]]:
    """The mask, and the calls that make a bias from it if the graph has those."""
    assert found.mask is not None
    mask, anchor = found.mask, found.result.node
    if found.filler != -math.inf:
        raise Decline("it masks with a finite number, so every key keeps a weight; -inf would do")
    if mask.kind != "add":
        return mask, []
    if tensor(mask.node).requires_grad:
        raise Decline("its mask needs a gradient")
    flags = as_flags(mask.node, effects)
    if flags and _is_stable(flags[0].node, flags[1], anchor, effects):
        if len(flags[1]) == 1 and not varies_by_pair(flags[0].node):
            raise Decline("its mask hides the same keys from all queries")
        return flags
    if origin(mask.node, effects).op.startswith("call"):
        raise Decline("its mask is computed, and is not visibly made of 0 and -inf")
    return mask, []


def _emit_mask(editor: Editor, anchor: Node, mask: Mask, bias_calls: list[Node]) -> Node:
    """The bias as it is, or flags in its shape that are true where a query sees a key."""
    node = mask.node
    if mask.kind == "drop":
        node = editor.emit(anchor, torch.logical_not, node)
    if bias_calls:
        sizes = [*map(editor.locate, tensor(bias_calls[0]).shape)]
        node = editor.emit(anchor, "expand", node, editor.emit_sizes(anchor, sizes))
    for call in bias_calls[1:]:  # the same views of the flags
        if not uncast(call, editor.effects) and not as_copy(call, editor.effects):
            target: Any = "reshape" if call.target == "view" else call.target
            node = editor.emit(anchor, target, node, *call.args[1:], **call.kwargs)
    return node


def _emit_read(editor: Editor, anchor: Node, node: Node, dtype: torch.dtype, given: Node) -> Node:
    """Where eager's backward keeps a copy of `node`, the program is free to write to it later."""
    is_copied = node is not given and not is_view(given)
    if tensor(anchor).requires_grad and is_copied and editor.may_change_later(node, anchor):
        return editor.emit(anchor, snapshot, node, dtype)
    return editor.emit_cast(anchor, node, dtype)


def _emit_operands(editor: Editor, found: Attention, reading: _Reading) -> list[Node]:
    anchor, heads, nodes = found.result.node, int(_shape(found.result)[1]), []
    for (node, order), given in zip(reading.operands, found.operands, strict=True):
        node = _emit_read(editor, anchor, node, reading.dtype, given.node)
        node = editor.emit(anchor, "permute", node, order)
        node = editor.emit(anchor, operator.getitem, node, (None,) * (RANK - len(order)))
        if (group := heads // int(tensor(node).shape[1])) > 1:
            node = editor.emit(anchor, "repeat_interleave", node, group, 1)
        nodes.append(node)
    return nodes


def _emit_as_result(editor: Editor, out: Node, result: Operand) -> Node:
    """With the result's axes, dtype and strides."""
    anchor, old = result.node, tensor(result.node)
    out = editor.emit(anchor, operator.getitem, out, (0,) * (RANK - old.ndim))
    out = editor.emit_cast(anchor, out, old.dtype)
    in_memory = memory_order(old)
    out = editor.emit(anchor, "permute", out, [result.order.index(axis) for axis in in_memory])
    out = editor.emit(
        anchor,
        "view_as",
        editor.emit(anchor, "flatten", editor.emit(anchor, "contiguous", out)),
        out,
    )
    return editor.emit(anchor, "permute", out, [in_memory.index(axis) for axis in range(old.ndim)])


def _nan_in(found: Attention) -> str:
    """Where the NaN of a query that sees no key ends up, in the letters of `masked_attention`."""
    if found.scores is None:
        return ""
    through_mask = "qk" if found.mask and found.mask.kind == "add" else ""
    return through_mask + ("" if found.zeroes_nan else "ov")


def rewrite(found: Attention, shared_seconds: float, context: Context) -> str:
    """`shared_seconds` is the `dense_seconds` of all attention under the same mask."""
    editor, anchor = context.editor, found.result.node
    _check_operands(found)
    mask, bias_calls = _read_mask(found, editor.effects)
    context.require_gain(
        shared_seconds >= profit.MASK_PLAN_MIN_SECONDS
        and dense_seconds(found) >= profit.MASKED_ATTENTION_MIN_SECONDS,
        TOO_SMALL,
    )
    reading = _reading(found, editor)
    fits = fits_float32_attention(tensor(anchor).device, int(_shape(found.result)[3]))
    if tensor(anchor).requires_grad and not reading.parts and not fits:
        raise Decline(
            "this GPU has too little shared memory for float32 gradients of such wide heads"
        )
    waits = reading.max_share < 1 or mask.kind == "add"
    context.require_gain(
        not (waits and context.settings.cuda_graphs),
        "a CUDA graph cannot wait to learn whether the mask is sparse",
    )
    forward = seconds_for(_multiplies(found), _dtype(found), with_backward=False)
    context.require_gain(not waits or forward >= profit.MASK_WAIT_MIN_SECONDS, TOO_SMALL)
    band = next(iter(reading.bands), None)
    table = [*tensor(band.table).shape[:-3], tensor(band.table).shape[-2]] if band else []
    sizes = editor.emit_sizes(anchor, [*map(editor.locate, table)])

    flags = _emit_mask(editor, anchor, mask, bias_calls)
    how = band and band.steps, sizes, reading.max_share, tensor(anchor).requires_grad
    plan = editor.emit_items(anchor, editor.emit(anchor, mask_plan, flags, *how))
    q, k, v = _emit_operands(editor, found, reading)
    tables = [
        _emit_read(editor, anchor, b.table, reading.dtype, b.members[-1]) for b in reading.bands
    ]
    bias = flags if mask.kind == "add" else None
    # Backward reads the result as it was computed, and PyTorch's kernels compute in its dtype.
    is_rounded = reading.parts == 1 and not waits and not tensor(anchor).requires_grad
    dtype = reading.dtype if is_rounded else _dtype(found)
    formula = found.scale, dtype, reading.parts, _is_added(found), _nan_in(found)
    out = editor.emit(anchor, masked_attention, q, k, v, tables, bias, plan, *formula)
    if found.zeroes_nan:
        out = emit_zeroed_nan(editor, anchor, out, v)
    editor.replace((anchor, _emit_as_result(editor, out, found.result)))
    what = "reads only the keys that its mask lets through"
    what += ", from the table behind their band" if band else ""
    is_narrower = reading.dtype != _dtype(found)
    return what + f", in {str(reading.dtype).removeprefix('torch.')}" * is_narrower
