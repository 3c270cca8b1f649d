"""`open_linear`: a TF32 linear whose epilogue is open to the pointwise work that Inductor fuses."""

import torch.nn.functional as F
from torch import Tensor

from meshfuse.ops.registration import opaque_operator


@opaque_operator("(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
def open_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Inductor never calls this: it generates the kernel from `kernels.open_linear`."""
    return F.linear(x, weight, bias)
