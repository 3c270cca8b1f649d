"""`nn.MultiheadAttention` and `nn.TransformerEncoderLayer` are opened if they have a mask.

Dynamo records the first as one call, and in inference the second too. Here each becomes linears
around plain attention, which the rule then judges as if the program had written it so.
"""

import inspect
import math
import operator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.recognise.attention import varies_by_pair
from meshfuse.graph.recognise.masks import as_flags
from meshfuse.graph.recognise.spellings import functional, is_float
from meshfuse.graph.values import elements, guarded_number, is_tensor, tensor
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.attention import sparse

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_MORE_KEYS = ("bias_k", "add_zero_attn", "static_k", "static_v")
_MASK_POSITION = 18  # among the arguments of the encoder layer's call


def _check(result: Node, heads: int, mask: Node, context: Context) -> None:
    """Decline what `sparse` is sure to, so that such a module stays as PyTorch wrote it."""
    require_kernels(result)
    require_regular(result)
    sparse.check_head_size(int(tensor(result).shape[-1]) // heads)
    multiplies = 2 * (elements([*tensor(result).shape, tensor(mask).shape[-1]]) or 0)
    seconds = sparse.seconds_for(multiplies, tensor(result).dtype, tensor(result).requires_grad)
    context.require_gain(seconds >= profit.MASKED_ATTENTION_MIN_SECONDS, sparse.TOO_SMALL)


def _emit_thirds(editor: Editor, anchor: Node, packed: Node | None) -> list[Any]:
    if packed is None:
        return [None] * 3
    return editor.emit_items(anchor, editor.emit(anchor, "chunk", packed, 3))


def _emit_heads(editor: Editor, anchor: Node, rows: Node, heads: int, axis: int) -> Node:
    """[batch, heads, positions, size], from rows whose positions lie along `axis`."""
    split = editor.emit(anchor, "unflatten", rows, -1, (heads, -1))
    return editor.emit(anchor, "movedim", split, axis, -2)


def _emit_rows(editor: Editor, anchor: Node, heads: Node, axis: int) -> Node:
    return editor.emit(anchor, "flatten", editor.emit(anchor, "movedim", heads, -2, axis), -2)


def _emit_softmax(editor: Editor, anchor: Node, q: Node, k: Node, v: Node, mask: Node) -> Node:
    """Attention that is spelled out, so a query that sees no key gets NaN."""
    emit = partial(editor.emit, anchor)
    q = emit("mul", q, int(tensor(q).shape[-1]) ** -0.5)
    scores = emit("matmul", q, emit("transpose", k, -1, -2))
    if is_float(mask):
        scores = emit("add", scores, mask)
    else:
        scores = emit("masked_fill", scores, mask, -math.inf)
    weights = emit("softmax", scores, -1, dtype=tensor(v).dtype)  # autocast would widen them
    return emit("matmul", weights, v)


def _open_attention(node: Node, context: Context) -> bool:
    bound = _SIGNATURE.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given, editor = bound.arguments, context.editor
    mask, heads, result = given["attn_mask"], given["num_heads"], sole_user(node)
    if not is_float(mask) or not varies_by_pair(mask) or given["is_causal"]:
        return False
    if not all(map(is_tensor, inputs := [given[name] for name in ("query", "key", "value")])):
        return False
    if result is None or result.args[1:] != (0,) or not is_tensor(result):
        raise Decline("its scores or weights are read elsewhere too")
    if given["training"] and guarded_number(given["dropout_p"]):
        raise Decline("it has dropout on its weights")
    if given["key_padding_mask"] or any(given[name] for name in _MORE_KEYS):
        raise Decline("it has a padding mask as well, or keys of its own")
    _check(result, heads, mask, context)
    emit, dtype, is_batched = (
        partial(editor.emit, node),
        tensor(result).dtype,
        tensor(result).ndim > 2,
    )

    def linear(*operands: Node | None) -> Node:
        """With the casts that autocast would make, which the examples have to show."""
        return emit(F.linear, *(each and editor.emit_cast(node, each, dtype) for each in operands))

    if given["use_separate_proj_weight"]:
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = _emit_thirds(editor, node, given["in_proj_weight"])
    rows = [*map(linear, inputs, weights, _emit_thirds(editor, node, given["in_proj_bias"]))]
    rows = rows if is_batched else [emit("unsqueeze", each, 1) for each in rows]
    q, k, v = (_emit_heads(editor, node, each, heads, 0) for each in rows)
    mask = editor.emit_cast(node, mask, dtype)
    mask = mask if tensor(mask).ndim == 2 else emit("unflatten", mask, 0, (-1, heads))
    if given["need_weights"]:
        out = _emit_softmax(editor, node, q, k, v, mask)
    else:
        out = emit(F.scaled_dot_product_attention, q, k, v, mask)
    out = _emit_rows(editor, node, out, 0)
    out = out if is_batched else emit("squeeze", out, 1)
    editor.replace((result, linear(out, given["out_proj_weight"], given["out_proj_bias"])))
    editor.graph.erase_node(node)
    return True


def _emit_encoder_mask(editor: Editor, anchor: Node, mask: Node) -> Node:
    """The layer's kernel hides a key wherever the mask is not zero, even by a finite number."""
    if as_flags(mask, editor.effects):
        return mask
    repeats = (internals.known_true(stride == 0) for stride in tensor(mask).stride()[:2])
    once = tuple(slice(1 if is_repeated else None) for is_repeated in repeats)
    return editor.emit(anchor, "ne", editor.emit(anchor, operator.getitem, mask, once), 0)


def _open_encoder_layer(node: Node, context: Context) -> bool:
    given: Any = node.args
    mask: Any = given[_MASK_POSITION] if len(given) > _MASK_POSITION else None
    if not is_float(mask) or tensor(mask).ndim != 4 or not varies_by_pair(mask):
        return False
    x, _, heads, packed, packed_bias, *projection, uses_gelu, norms_first, eps = given[:10]
    norms, up, down = (given[10:12], given[12:14]), given[14:16], given[16:18]
    _check(node, heads, mask, context)
    editor, emit = context.editor, partial(context.editor.emit, node)

    def attend(x: Node) -> Node:
        thirds = (_emit_thirds(editor, node, each) for each in (packed, packed_bias))
        rows = (emit(F.linear, x, *own) for own in zip(*thirds, strict=True))
        q, k, v = (_emit_heads(editor, node, each, heads, 1) for each in rows)
        out = _emit_softmax(editor, node, q, k, v, _emit_encoder_mask(editor, node, mask))
        return emit(F.linear, _emit_rows(editor, node, out, 1), *projection)

    def feed_forward(x: Node) -> Node:
        return emit(F.linear, emit(F.gelu if uses_gelu else F.relu, emit(F.linear, x, *up)), *down)

    width = (int(tensor(x).shape[-1]),)
    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norms_first:
            x = emit("add", x, block(emit(F.layer_norm, x, width, *norm, eps)))
        else:
            x = emit(F.layer_norm, emit("add", x, block(x)), width, *norm, eps)
    editor.replace((node, x))
    return True


def open_module(node: Node, context: Context) -> None:
    """Opening gains nothing by itself, so the report has it as a note."""
    is_layer = functional(node, context.editor.effects, "_transformer_encoder_layer_fwd")
    if is_layer and _open_encoder_layer(node, context):
        context.note(node, "opened nn.TransformerEncoderLayer")
    elif node.target is F.multi_head_attention_forward and _open_attention(node, context):
        context.note(node, "opened nn.MultiheadAttention")
