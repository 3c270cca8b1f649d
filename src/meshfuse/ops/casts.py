"""Many small tensors converted in one launch."""

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.registration import kernel_operator


@kernel_operator(
    "(Tensor[] tensors, ScalarType dtype) -> Tensor[]",
    lambda tensors, dtype: [torch.empty_like(tensor, dtype=dtype) for tensor in tensors],
    only_launches=False,
)
def cast_each(copies: list[Tensor], tensors: list[Tensor], dtype: torch.dtype) -> None:
    internals.copy_each(copies, tensors)
