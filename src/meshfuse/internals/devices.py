"""Calls on real tensors and devices that have no public form, or only a slow one."""

from collections.abc import Callable
from typing import Any

import torch

# What Inductor's generated code calls: each takes a fraction of its public form's time. A build of
# PyTorch without CUDA lacks the first two, and never needs them.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
empty_on_current_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
without_autocast: Any = torch._C._DisableAutocast
shares_memory: Any = torch._C._is_alias_of  # type: ignore[attr-defined]


def addmm_activation(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, is_gelu: bool, out: torch.Tensor
) -> None:
    """ReLU, or on a GPU the tanh form of GELU, in the epilogue of cuBLASLt's matmul."""
    torch._addmm_activation(bias, left, right, use_gelu=is_gelu, out=out)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source to its target. On a GPU, dozens of dense tensors take one launch."""
    torch._foreach_copy_(targets, sources)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """On a GPU a device-side assertion, for which the host does not wait; on a CPU an error."""
    torch._assert_async(condition, message)


def allows_tf32() -> bool:
    """Whether float32 matmuls may use TF32. The older flags raise once this one has been set."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def has_amx(dtype: torch.dtype) -> bool:
    """Whether this CPU has Intel's matrix units for a half-precision `dtype`."""
    is_bfloat16 = dtype == torch.bfloat16
    return torch.cpu._is_amx_tile_supported() if is_bfloat16 else torch.cpu._is_amx_fp16_supported()


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def cpu_allocations(step: Callable[[], Any]) -> list[int]:
    """The bytes that `step` allocates (negative: frees) on the CPU, in order."""
    # The legacy profiler, since the newer one prints to the terminal as it starts and stops.
    profiler = torch._C._profiler
    flags = (False, True, False, False, False)  # only profile_memory
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig()
    )
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(config)
    try:
        step()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]
