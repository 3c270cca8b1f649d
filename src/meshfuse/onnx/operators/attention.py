"""The attention and rotary embedding of opset 23 and later."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.host import Place
from meshfuse.onnx.operators.layout import pad_with
from meshfuse.onnx.operators.table import TypeCode, on_tensors


def split_heads(x: Tensor, count: int) -> Tensor:
    """[batch, heads, length, width]"""
    return x if x.ndim == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def _visible(
    q: Tensor, keys: int, past: int, valid: Tensor | None, left: int, right: int
) -> Tensor | None:
    """Which keys each query may see, by position. A negative reach is unbounded."""
    if valid is None and left < 0 and right < 0:
        return None
    key, query = (torch.arange(length, device=q.device) for length in (keys, q.shape[2]))
    ends = keys if valid is None else valid.view(-1, 1, 1, 1)
    ahead = key - query[:, None] - (past if valid is None else ends - q.shape[2])
    visible = (key < ends).unsqueeze(0) if valid is None else key < ends
    visible = visible & (ahead >= -left) if left >= 0 else visible
    return visible & (ahead <= right) if right >= 0 else visible


def _bias(q: Tensor, keys: int, mask: Tensor | None, visible: Tensor | None) -> Tensor | None:
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros(()), -math.inf)
        mask = pad_with(torch.atleast_2d(mask).to(q.dtype), [0], [keys - mask.shape[-1]], -math.inf)
    if visible is None:
        return mask
    return torch.where(visible, q.new_zeros(()) if mask is None else mask, -math.inf)


def _stages(
    q: Tensor, k: Tensor, bias: Tensor | None, scale: float, softcap: float, precision: torch.dtype
) -> list[Tensor]:
    """The scores: as they are, capped, with the bias, and as weights."""
    raw = (q * math.sqrt(abs(scale))) @ (k * math.copysign(math.sqrt(abs(scale)), scale)).mT
    capped = softcap * torch.tanh(raw / softcap) if softcap > 0 else raw
    biased = capped if bias is None else capped + bias
    sees_nothing = biased.isneginf().all(-1, keepdim=True)
    weights = biased.masked_fill(sees_nothing, 0).to(precision).softmax(-1).to(q.dtype)
    return [raw, capped, biased, weights.masked_fill(sees_nothing, 0)]


@on_tensors("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    valid_keys: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: TypeCode | None = None,
    outputs: int,
    place: Place,
) -> list[Tensor]:
    q, k, v = (
        split_heads(query, q_num_heads),
        split_heads(key, kv_num_heads),
        split_heads(value, kv_num_heads),
    )
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    results = [k, v]
    if (group := q.shape[1] // k.shape[1]) != 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    reach = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(q, k.shape[2], mask, _visible(q, k.shape[2], past, valid_keys, *reach))
    precision = q.dtype if softmax_precision is None else place.dtype(softmax_precision)
    if (
        outputs < 4
        and softcap <= 0
        and precision in (q.dtype, torch.float32)
        and v.dtype == q.dtype
    ):
        y = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    else:
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        stages = _stages(q, k, bias, scale, softcap, precision)
        y = (stages[-1].to(v.dtype) @ v).to(q.dtype)
        results.append(stages[qk_matmul_output_mode])
    return [y if query.ndim == 4 else y.transpose(1, 2).flatten(2), *results][:outputs]


@on_tensors("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((t if positions is None else t[positions]).unsqueeze(1) for t in (cos, sin))
    pair_axis = -1 if interleaved else -2
    pairs = heads[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(pair_axis)
    turned = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis)
    y = torch.cat([turned.flatten(-2), heads[..., width:]], -1)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)
