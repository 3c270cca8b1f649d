"""Matmuls that cuBLAS computes, with or without cuBLASLt's epilogue."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.registration import kernel_operator

# A shallower matmul is bound by memory, where our kernel is as fast.
MIN_DEPTH = 256
MAX_PROBES = 64  # each waits for the GPU, so sizes that change at every step must run out of them

_keeps_nan: dict[Hashable, bool] = {}


@kernel_operator(
    "(Tensor left, Tensor right, Tensor? bias) -> Tensor",
    lambda left, right, bias: left.new_empty((left.shape[0], right.shape[1])),
    only_launches=False,
)
def cublas_matmul(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    """`mm` or `addmm` under a name of ours, until the pass `restore_mm` renames it.

    The name hides the call from Inductor's padding of the row count, which copies the rows and
    aligns nothing.
    """
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, *, layer: Tensor) -> Tensor:
    """left @ right + bias, in a layer whose weight is `layer`. Odd widths do gain from padding."""
    if all(size % 8 == 0 for size in layer.shape):
        return cublas_matmul(left, right, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


@kernel_operator(
    "(Tensor left, Tensor right) -> Tensor",
    lambda left, right: left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32),
    only_launches=False,
)
def float32_matmul(out: Tensor, left: Tensor, right: Tensor) -> None:
    """The float32 result of half-precision matrices. On a CPU the operands are widened first."""
    if left.is_cuda:
        torch.mm(left, right, torch.float32, out=out)
    else:
        torch.mm(left.float(), right.float(), out=out)


def unrounded_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T in float32 or better, for a term of a sum in which it may cancel."""
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    return float32_matmul(x, weight.T) if is_half else matmul(x, weight.T, layer=weight)


def has_epilogue_for(
    shape: Sequence[int], device: torch.device, activation: str | None, has_backward: bool
) -> bool:
    """Whether cuBLASLt applies `activation` for a weight of `shape`.

    It has ReLU, and a tanh GELU that keeps nothing for backward.
    """
    return (
        device.type in ("cuda", "meta")
        and (activation == "relu" or (activation == "gelu_tanh" and not has_backward))
        and shape[1] >= MIN_DEPTH
        and all(size % 8 == 0 for size in shape)
    )


def _relu_keeps_nan(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    """Some of cuBLASLt's kernels turn NaN into zero, so the one for each problem is tried once."""
    layouts = ((t.shape, t.stride(), t.data_ptr() % 256) for t in (x, weight, bias))
    problem = (x.device, x.dtype, internals.allows_tf32(), *layouts)
    if problem not in _keeps_nan:
        if len(_keeps_nan) >= MAX_PROBES or internals.is_capturing(x):
            return False
        lead = bias.data_ptr() % 256 // bias.element_size()
        poisoned = bias.new_full((lead + len(bias),), torch.nan)[lead:]
        internals.addmm_activation(poisoned, x, weight.T, False, out)
        _keeps_nan[problem] = bool(out.isnan().all())
    return _keeps_nan[problem]


@kernel_operator(
    "(Tensor x, Tensor weight, Tensor bias, str activation) -> Tensor",
    lambda x, weight, bias, activation: x.new_empty((x.shape[0], weight.shape[0])),
    only_launches=False,
)
def cublas_activation(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, activation: str
) -> None:
    """act(x W^T + b). The epilogue faults on a bias that is not aligned, so each call checks."""
    is_gelu = activation == "gelu_tanh"
    if bias.data_ptr() % 16 or bias.stride(0) != 1:
        bias = bias.clone(memory_format=torch.contiguous_format)
    if is_gelu or _relu_keeps_nan(out, x, weight, bias):
        internals.addmm_activation(bias, x, weight.T, is_gelu, out)
    else:
        F.relu_(torch.addmm(bias, x, weight.T, out=out))
