"""One layer of an MLP, and the choice between our matmul kernel and cuBLAS.

Where the kernel would lose, the same formula is written in plain PyTorch: cuBLAS then computes the
matmul and Inductor makes one pass of the epilogue.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import MAX_MATMUL_INPUTS, interpreting
from meshfuse.ops.activations import ACTIVATIONS, GRADIENTS
from meshfuse.ops.alignment import aligned
from meshfuse.ops.cublas import cublas_activation, has_epilogue_for, matmul, unrounded_matmul
from meshfuse.ops.matmul import matmul_backward, matmul_forward

# Past this depth cuBLAS's faster inner loop outweighs the pass that the epilogue saves.
MAX_DEPTH = 1024
MAX_FLOAT32_DEPTH = 32


def kernel_wins(depths: Sequence[int], width: int, dtype: torch.dtype) -> bool:
    """Whether the kernel beats cuBLAS for inputs of these depths and this output width."""
    deepest = MAX_FLOAT32_DEPTH if dtype == torch.float32 and not interpreting() else MAX_DEPTH
    return (
        len(depths) <= MAX_MATMUL_INPUTS
        and all(size > 0 and size % 8 == 0 for size in (*depths, width))  # 128-bit accesses
        and max(depths) <= deepest
    )


def judged_width(width: int, dtype: torch.dtype, is_lone: bool = True) -> int:
    """The output width to pass to `kernel_wins`.

    For a lone matmul in half precision, our kernel writes an odd width as it is, where cuBLAS has
    to pad. Such a width therefore counts as aligned.
    """
    return aligned(width) if is_lone and dtype != torch.float32 else width


def layer(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    addends: Sequence[Tensor],
    indices: Sequence[Tensor],
    activation: str | None,
    dtype: torch.dtype,
    has_backward: bool,
) -> tuple[Tensor, Tensor]:
    """Return act(pre) and what its backward needs, where pre = sum(x W^T) + bias + addends.

    The first addends are tables, gathered by `indices`. They may be wider than `dtype`, which is
    that of everything else.
    """
    is_lone = len(inputs) == 1 and not addends
    if (
        is_lone
        and bias is not None
        and has_epilogue_for(weights[0].shape, bias.device, activation, has_backward)
    ):
        out = cublas_activation(inputs[0], weights[0], bias, activation)
        return out, out
    if inputs:
        width = weights[0].shape[0]
        written = judged_width(width, dtype, is_lone)
        has_epilogue = activation is not None or not is_lone or written != width
        if has_epilogue and kernel_wins([x.shape[1] for x in inputs], written, dtype):
            keep_pre = activation not in (None, "relu")
            arguments = (inputs, weights, bias, addends, indices, activation, dtype, keep_pre)
            out, pre = matmul_forward(*arguments)
            return out, pre if keep_pre else out
    if len(inputs) > 1 or any(addend.dtype != dtype for addend in addends):  # a split linear
        terms = [*map(unrounded_matmul, inputs, weights)]
    else:
        terms = [matmul(x, w.T, bias, layer=w) for x, w in zip(inputs, weights, strict=True)]
        bias = None if inputs else bias
    terms += [table[index] for table, index in zip(addends, indices, strict=False)]
    terms += addends[len(indices) :]
    pre = functools.reduce(torch.add, terms if bias is None else [*terms, bias]).to(dtype)
    out = pre if activation is None else ACTIVATIONS[activation](pre)
    return out, out if activation == "relu" else pre


def through_layer(
    grad: Tensor, weight: Tensor, saved: Tensor, activation: str, sum_columns: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Take `grad` back through `act(pre) W^T`.

    Returns the gradient of pre, act(pre), and on request the gradient's column sums.
    """
    recompute = activation != "relu"
    if kernel_wins([grad.shape[1]], saved.shape[1], grad.dtype):
        grad, hidden, sums = matmul_backward(
            grad, weight, saved, activation, recompute, sum_columns
        )
        return grad, hidden if recompute else saved, sums
    grad = GRADIENTS[activation](matmul(grad, weight, layer=weight), saved)
    hidden = ACTIVATIONS[activation](saved) if recompute else saved
    return grad, hidden, grad.sum(0) if sum_columns else None
