"""Whether a public operator runs our kernels or PyTorch's."""

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.limits import interpreting

# Uncompiled, a smaller result is done before Python could launch our kernels: PyTorch's compute it.
MIN_EAGER_BYTES = 96 << 20


def wants_kernels(x: Tensor, elements: int | None = None) -> bool:
    """Whether a public operator on `x` should try ours, for a result of that many `elements`."""
    if type(x) not in (Tensor, torch.nn.Parameter):
        return False
    if not torch.compiler.is_compiling():
        size = (x.numel() if elements is None else elements) * x.element_size()
        if not (size >= MIN_EAGER_BYTES or (x.is_cpu and interpreting())) or x.is_nested:
            return False
    return not internals.is_transforming()
