"""The two halves of `scaled_dot_product_attention`, for a caller that keeps what lies between.

Operands are [batch, heads, rows, size] and aligned, and `bias` has the shape of the scores.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten
_LOG_TOTALS_ALIGNMENT = 32  # to which the memory-efficient kernel pads the queries


def _picks_cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> bool:
    """Whether PyTorch would. Some sizes have a forward kernel only, so it is asked for training."""
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(q.detach().requires_grad_(), k, v, bias)
    return bool(choice == SDPBackend.CUDNN_ATTENTION.value)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each softmax's denominator: [batch, heads, queries]."""
    if q.is_cpu:
        run = _aten._scaled_dot_product_flash_attention_for_cpu
        out, log_totals = run(q, k, v, attn_mask=bias, scale=scale)
    elif _picks_cudnn(q, k, v, bias):
        run = _aten._scaled_dot_product_cudnn_attention
        out, log_totals, *_ = run(q, k, v, bias, True, scale=scale)
    else:
        run = _aten._scaled_dot_product_efficient_attention
        out, log_totals, *_ = run(q, k, v, bias, True, scale=scale)
    return out, log_totals.flatten(2)[:, :, : q.shape[2]]


def dense_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    out: Tensor,
    log_totals: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    if q.is_cpu:
        run = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(run(grad, q, k, v, out, log_totals, 0.0, False, attn_mask=bias, scale=scale))
    if _picks_cudnn(q, k, v, bias):
        seed = q.new_zeros((), dtype=torch.int64)  # of a dropout that there is not
        saved = out, log_totals[..., None], seed, seed, bias, None, None, q.shape[2], k.shape[2]
        run = _aten._scaled_dot_product_cudnn_attention_backward
        return tuple(run(grad, q, k, v, *saved, 0.0, False, scale=scale))
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    padded = F.pad(log_totals, (0, -q.shape[2] % _LOG_TOTALS_ALIGNMENT), value=torch.inf)
    run = _aten._scaled_dot_product_efficient_attention_backward
    wanted = [True, True, True, False]
    return tuple(run(grad, q, k, v, bias, out, padded, seed, seed, 0.0, wanted, scale=scale)[:3])
