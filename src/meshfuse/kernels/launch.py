"""The one place where kernels are launched, and the arithmetic that launch code shares."""

import functools
from typing import Any

import torch
import triton

from meshfuse.kernels import replay
from meshfuse.kernels.limits import interpreting

# triton.cdiv and triton.next_power_of_2 cost microseconds a call on the host.


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def has_async_products() -> bool:
    """Whether the current GPU's tensor cores read shared memory, as Hopper's do."""
    return interpreting() or triton.runtime.driver.active.get_current_target().arch >= 90


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tensors: tuple[Any, ...],
    counts: tuple[int | None, ...],
    constants: tuple[Any, ...],
    **options: int | None,
) -> None:
    """Run `kernel(*tensors, *counts, *constants)` on the current stream; `options` are Triton's.

    An entry of `tensors` may also be None or a tuple of tensors.
    """
    if grid[0] and grid[1]:
        compiled = kernel[grid](*tensors, *counts, *constants, **options)
        replay.note(replay.Launch(compiled, grid, tensors, (*counts, *constants)))
