"""The gradient that `linear(x[s] - x[r], W)` gives to `x`, as one matmul on the nodes.

    grad x  =  (sum_by(s, grad) - sum_by(r, grad)) W

Two tables of zeros are gathered and added to the linear's result, so autograd makes those sums.
"""

from typing import Any

import torch
from torch import Tensor

from meshfuse.ops.cublas import matmul
from meshfuse.ops.matrices import as_rows, with_shape
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast


@kernel_operator(
    "(Tensor like, SymInt rows, SymInt width) -> Tensor",
    lambda like, rows, width: like.new_empty_strided((rows, width), (0, 1)),
    only_launches=False,
)
def repeated_zeros(zeros: Tensor, like: Tensor, rows: int, width: int) -> None:
    """One row of memory. Inductor would write out all rows of an `expand` that a kernel reads."""
    zeros[:1].zero_()


class _DifferenceTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(weight)
        return tuple(repeated_zeros(weight, table.shape[0], weight.shape[0]) for _ in range(2))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, plus: Tensor, minus: Tensor) -> Any:
        [weight] = ctx.saved_tensors
        return matmul(plus - minus, weight, layer=weight), None


@fused_operator("(Tensor table, Tensor weight) -> (Tensor, Tensor)")
def difference_tables(table: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros that give `table` the gradients of `linear(table, weight)` and of its negative."""
    plus, minus = _DifferenceTables.apply(as_rows(table), weight.detach())
    shape = [*table.shape[:-1], weight.shape[0]]
    return with_shape(plus, shape), with_shape(minus, shape)
