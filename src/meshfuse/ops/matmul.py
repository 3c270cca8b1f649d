"""The kernel operators of a matmul with an epilogue: its forward, and its input's gradient."""

import torch
from torch import Tensor

from meshfuse.ops.matrices import dense_rows
from meshfuse.ops.registration import kernel_operator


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
def matmul_forward(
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
    from meshfuse.kernels.matmul.epilogue import epilogue_matmul

    epilogue_matmul(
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
def matmul_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    grad: Tensor,
    weight: Tensor,
    saved: Tensor,
    activation: str,
    recompute: bool,
    sum_columns: bool,
) -> None:
    from meshfuse.kernels.matmul.epilogue import epilogue_matmul

    epilogue_matmul(
        [dense_rows(grad)],
        [weight.T],
        outputs[0],
        activation=activation,
        saved=saved.contiguous(),
        side=outputs[1],
        column_sums=outputs[2],
    )
