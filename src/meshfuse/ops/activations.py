"""The activations that an epilogue can hold, and their gradients."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.ops.alignment import aligned
from meshfuse.ops.matrices import dense_rows
from meshfuse.ops.registration import kernel_operator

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


def _allocate_gradient(
    grad: Tensor, saved: Tensor | None, activation: str | None, sum_columns: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width = grad.shape
    return grad.new_empty((rows, aligned(width))), grad.new_empty(width) if sum_columns else None


@kernel_operator(
    "(Tensor grad, Tensor? saved, str? activation, bool sum_columns) -> (Tensor, Tensor?)",
    _allocate_gradient,
)
def activation_backward(
    outputs: tuple[Tensor, Tensor | None],
    grad: Tensor,
    saved: Tensor | None,
    activation: str | None,
    sum_columns: bool,
) -> None:
    """The gradient of pre, padded with zeros for the tensor cores, and its column sums."""
    from meshfuse.kernels.matmul.activation_backward import activation_backward

    activation_backward(
        dense_rows(grad), None if saved is None else saved.contiguous(), activation, *outputs
    )
