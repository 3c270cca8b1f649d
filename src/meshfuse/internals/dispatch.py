"""Watching the ATen operators that code runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class DispatchMode(TorchDispatchMode):
    """While one is entered, its `__torch_dispatch__` gets each operator, also those of backward."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch wraps each call in `torch.compiler.disable`


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's formula for an operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    is_composite = operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    return operator.decompose if is_composite else decomposition_table.get(operator)


@contextmanager
def plain_eager_mode() -> Iterator[None]:
    """Real CPU tensors with gradients, whatever modes the caller of a compiled function is in."""
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
        torch.autograd.set_detect_anomaly(False),
        without_hooks(),
    ):
        yield
