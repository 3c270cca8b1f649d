"""Matrix products with an epilogue, and the choice between our kernel and the library's.

Where the kernel would lose, the same formula is written in plain PyTorch: cuBLAS then computes the
product and Inductor makes one pass of the epilogue.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.kernels.limits import MAX_PRODUCT_INPUTS, interpreting
from meshfuse.ops.cublas import has_epilogue_for, library_activation, matmul, unrounded_matmul
from meshfuse.ops.library import dense_rows, kernel_operator

aten = torch.ops.aten

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda pre: F.gelu(pre, approximate="tanh"),
}
# The gradient before the activation. ReLU's reads its output as well as its input.
GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, saved: aten.threshold_backward(grad, saved, 0),
    "silu": aten.silu_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda grad, saved: aten.gelu_backward(grad, saved, approximate="tanh"),
}

# Past this depth cuBLAS's faster inner loop outweighs the pass that the epilogue saves.
MAX_DEPTH = 1024
MAX_FLOAT32_DEPTH = 32


def aligned(width: int) -> int:
    return -(-width // 8) * 8


def kernel_wins(depths: Sequence[int], width: int, dtype: torch.dtype) -> bool:
    """Whether the kernel beats the library for inputs of these depths and this output width."""
    deepest = MAX_FLOAT32_DEPTH if dtype == torch.float32 and not interpreting() else MAX_DEPTH
    return (
        len(depths) <= MAX_PRODUCT_INPUTS
        and all(size > 0 and size % 8 == 0 for size in (*depths, width))  # 128-bit accesses
        and max(depths) <= deepest
    )


def judged_width(width: int, dtype: torch.dtype, is_lone: bool = True) -> int:
    """For `kernel_wins`. A lone product in half precision writes an odd width as it is, where the
    library has to pad, so it counts as the aligned one."""
    return aligned(width) if is_lone and dtype != torch.float32 else width


def padded(tensor: Tensor, axis: int = -1) -> Tensor:
    extra = aligned(tensor.shape[axis]) - tensor.shape[axis]
    return F.pad(tensor, [0, 0] * (-1 - axis) + [0, extra]) if extra else tensor


def _allocate_forward(
    inputs: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    addends: list[Tensor],
    indices: list[Tensor],
    activation: str | None,
    dtype: torch.dtype,
    keep_pre: bool,
) -> tuple[Tensor, Tensor | None]:
    out = inputs[0].new_empty((inputs[0].shape[0], weights[0].shape[0]), dtype=dtype)
    return out, torch.empty_like(out) if keep_pre else None


@kernel_operator(
    "(Tensor[] inputs, Tensor[] weights, Tensor? bias, Tensor[] addends, Tensor[] indices,"
    " str? activation, ScalarType dtype, bool keep_pre) -> (Tensor, Tensor?)",
    _allocate_forward,
)
def product_forward(
    outputs: tuple[Tensor, Tensor | None],
    inputs: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    addends: list[Tensor],
    indices: list[Tensor],
    activation: str | None,
    dtype: torch.dtype,
    keep_pre: bool,
) -> None:
    from meshfuse.kernels.product import product

    product(
        [dense_rows(x) for x in inputs],
        weights,
        outputs[0],
        bias=None if bias is None else dense_rows(bias),
        addends=[dense_rows(addend) for addend in addends],
        indices=indices,
        activation=activation,
        side=outputs[1],
    )


def _allocate_backward(
    grad: Tensor, weight: Tensor, saved: Tensor, activation: str, recompute: bool, sum_columns: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (
        saved.new_empty(saved.shape),
        saved.new_empty(saved.shape) if recompute else None,
        saved.new_empty(saved.shape[1]) if sum_columns else None,
    )


@kernel_operator(
    "(Tensor grad, Tensor weight, Tensor saved, str activation, bool recompute, bool sum_columns)"
    " -> (Tensor, Tensor?, Tensor?)",
    _allocate_backward,
)
def product_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    grad: Tensor,
    weight: Tensor,
    saved: Tensor,
    activation: str,
    recompute: bool,
    sum_columns: bool,
) -> None:
    from meshfuse.kernels.product import product

    product(
        [dense_rows(grad)],
        [weight.T],
        outputs[0],
        activation=activation,
        saved=saved.contiguous(),
        side=outputs[1],
        column_sums=outputs[2],
    )


def _allocate_slopes(
    grad: Tensor, saved: Tensor | None, activation: str | None, sum_columns: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width = grad.shape
    return grad.new_empty((rows, aligned(width))), grad.new_empty(width) if sum_columns else None


@kernel_operator(
    "(Tensor grad, Tensor? saved, str? activation, bool sum_columns) -> (Tensor, Tensor?)",
    _allocate_slopes,
)
def activation_backward(
    outputs: tuple[Tensor, Tensor | None],
    grad: Tensor,
    saved: Tensor | None,
    activation: str | None,
    sum_columns: bool,
) -> None:
    """The gradient of pre, padded with zeros for the tensor cores, and its column sums."""
    from meshfuse.kernels.slopes import slopes

    slopes(dense_rows(grad), None if saved is None else saved.contiguous(), activation, *outputs)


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
        out = library_activation(inputs[0], weights[0], bias, activation)
        return out, out
    if inputs:
        width = weights[0].shape[0]
        written = judged_width(width, dtype, is_lone)
        has_epilogue = activation is not None or not is_lone or written != width
        if has_epilogue and kernel_wins([x.shape[1] for x in inputs], written, dtype):
            keep_pre = activation not in (None, "relu")
            arguments = (inputs, weights, bias, addends, indices, activation, dtype, keep_pre)
            out, pre = product_forward(*arguments)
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
        grad, hidden, sums = product_backward(
            grad, weight, saved, activation, recompute, sum_columns
        )
        return grad, hidden if recompute else saved, sums
    grad = GRADIENTS[activation](matmul(grad, weight, layer=weight), saved)
    hidden = ACTIVATIONS[activation](saved) if recompute else saved
    return grad, hidden, grad.sum(0) if sum_columns else None
