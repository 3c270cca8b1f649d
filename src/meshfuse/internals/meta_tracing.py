"""Tracing `meta` tensors as a GPU's tensors would be traced.

Autocast ignores `meta` tensors, and fake CUDA tensors abort a build of PyTorch without CUDA. So
Dynamo gets fake CPU tensors, and the CPU's autocast is given CUDA's choice of dtypes.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from meshfuse.internals.patching import replaced
from meshfuse.internals.pytrees import map_tensors, tree_leaves

# Where CUDA's autocast differs: these compute in float32, and those in their widest input's dtype.
_IN_FLOAT32 = """
    cumprod cumsum exp expm1 group_norm layer_norm log log1p log2 log10 log_softmax.int logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal rms_norm rsqrt softmax.int softplus sum
    sum.dim_IntList
""".split()
_IN_THE_WIDEST = "addcdiv addcmul atan2 dot index_put scatter_add".split()


def _widening(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        dtypes = [getattr(leaf, "dtype", None) for leaf in tree_leaves(args)]
        is_wide = name in _IN_FLOAT32 or torch.float32 in dtypes
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            return operator(*(map_tensors(widen, args) if is_wide else args), **kwargs)

    return run


@contextmanager
def meta_traced_on_cpu() -> Iterator[None]:
    """Sizes and numbers that depend on data stay in the graph, since no code could compute them."""
    import torch._dynamo
    from torch._subclasses.meta_utils import MetaTensorDescriber

    describe = MetaTensorDescriber.describe_tensor
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        return dataclasses.replace(describe(*args, **kwargs), device=torch.device("cpu"))

    captured = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with ExitStack() as stack:
        stack.enter_context(replaced(MetaTensorDescriber, "describe_tensor", on_cpu))
        stack.enter_context(torch._dynamo.config.patch(captured))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in (*_IN_FLOAT32, *_IN_THE_WIDEST):
            on_cuda, on_host = (
                has_kernel(f"aten::{name}", f"Autocast{d}") for d in ("CUDA", "CPU")
            )
            if on_cuda and not on_host:
                library.impl(name, _widening(name), "AutocastCPU")
        yield


def move_example_to_meta(example: Any) -> None:
    if hasattr(example, "__tensor_flatten__"):
        for name in example.__tensor_flatten__()[0]:
            move_example_to_meta(getattr(example, name))
    elif hasattr(example, "fake_device"):
        example.fake_device = torch.device("meta")
