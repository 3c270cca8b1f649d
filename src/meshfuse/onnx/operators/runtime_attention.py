"""ONNX Runtime's two attentions, as `scaled_dot_product_attention`.

Their masks do not remove a key. They add `mask_filter_value` to its score, so a query whose keys
are all masked still has a result.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.operators.attention import split_heads
from meshfuse.onnx.operators.table import on_tensors


def _kept_keys(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """Any form of mask as Booleans that broadcast to [batch, heads, queries, keys]."""
    batch, _, queries, _ = q.shape
    if mask.ndim == 4:  # made for the longest sequence
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    # Where each sequence ends. A mask of twice that length goes on with where they start.
    position = torch.arange(keys, device=q.device)
    kept = position < mask[:batch].view(-1, 1, 1, 1)
    has_starts = mask.shape[0] == 2 * batch
    return kept & (position >= mask[batch:].view(-1, 1, 1, 1)) if has_starts else kept


def _attend(
    operands: Sequence[Tensor],
    past: int,
    mask: Tensor | None,
    bias: Tensor | None,
    filter_value: float,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """[batch, queries, heads * width]. The first `past` keys come before the first query."""
    q, k, v = operands
    lowest, added = torch.finfo(q.dtype).min, None
    if mask is not None:
        kept = _kept_keys(mask, q, k.shape[2])
        added = torch.where(kept, q.new_zeros(()), max(filter_value, lowest))
    if is_causal and (added is not None or bias is not None or past != 0):
        query, key = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        is_seen = key <= query[:, None] + past
        added = torch.where(is_seen, q.new_zeros(()) if added is None else added, lowest)
        is_causal = False
    if bias is not None:
        added = bias if added is None else added + bias
    y = F.scaled_dot_product_attention(q, k, v, added, is_causal=is_causal, scale=scale or None)
    return y.transpose(1, 2).flatten(2)


@on_tensors("com.microsoft.Attention")
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    projected = F.linear(x, weight.t(), bias)
    pieces = projected.split(list(qkv_hidden_sizes) or weight.shape[1] // 3, -1)
    q, k, v = (split_heads(piece, num_heads) for piece in pieces)
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1:
        mask = None  # ONNX Runtime ignores a mask that is the same for every key
    earlier, is_causal = 0 if past is None else past.shape[3], bool(unidirectional)
    y = _attend((q, k, v), earlier, mask, attention_bias, mask_filter_value, is_causal, scale)
    return [y] if outputs == 1 else [y, torch.stack([k, v])]


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None) -> Sequence[Tensor]:
    """The three operands. A packed tensor is [batch, length, heads, 2 or 3, width]."""
    if key is None:
        return [piece.flatten(2) for piece in query.unbind(3)]
    if value is None:
        return [query, *(piece.flatten(2) for piece in key.unbind(3))]
    return query, key, value


@on_tensors("com.microsoft.MultiHeadAttention", most_outputs=3)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    q, k, v = _unpacked(query, key, value)
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        if k.ndim == 3:  # keys that are cut into heads come from a cache, and have their bias
            k, v = k + bias[width : 2 * width], v + bias[2 * width :]
    q, k, v = (split_heads(operand, num_heads) for operand in (q, k, v))
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    earlier = 0 if past_key is None else past_key.shape[2]
    is_causal = bool(unidirectional and q.shape[2] != 1)
    y = _attend((q, k, v), earlier, mask, attention_bias, mask_filter_value, is_causal, scale)
    return [y, k, v][:outputs]
