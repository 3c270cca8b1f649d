"""The one place where kernels are launched, and the arithmetic that launch code shares."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from meshfuse.kernels.runtime import replay
from meshfuse.kernels.runtime.limits import MAX_PROGRAMS, has_known_gluon, interpreting

# triton.cdiv and triton.next_power_of_2 cost microseconds a call on the host.


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "meta" and torch.cuda.is_initialized():  # in a rehearsal
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_hopper() -> bool:
    """Whether the current GPU is sm_90, for which some kernels and tiles are tuned.

    A later architecture is no superset of it: sm_100 accumulates in tensor memory, and sm_120 has
    the tensor cores and the small shared memory of sm_89. The interpreter runs Hopper's kernels.
    """
    return interpreting() or triton.runtime.driver.active.get_current_target().arch == 90


def has_gluon() -> bool:
    """Whether our Gluon kernels can run: they are Hopper's, and the interpreter has no Gluon."""
    return has_known_gluon() and not interpreting() and is_hopper()


def can_describe(matrix: torch.Tensor) -> bool:
    row_bytes = matrix.stride(0) * matrix.element_size()
    is_aligned = matrix.data_ptr() % 16 == row_bytes % 16 == 0
    return is_aligned and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]


def describe(matrix: torch.Tensor, *block: int) -> TensorDescriptor:
    """`matrix` as Hopper's TMA takes it, a block at a time."""
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), list(block))


_rehearsal: ContextVar[dict[str, Callable[[], Any]] | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearsing() -> Iterator[dict[str, Callable[[], Any]]]:
    """Meanwhile nothing is launched. Each distinct launch leaves a function that compiles it."""
    token = _rehearsal.set(launches := dict[str, Callable[[], Any]]())
    try:
        yield launches
    finally:
        _rehearsal.reset(token)


def _types(operand: Any) -> Any:
    return (
        [*map(_types, operand)] if isinstance(operand, tuple) else getattr(operand, "dtype", None)
    )


class Shared(NamedTuple):
    """Shared memory that a kernel manages itself. It follows what Triton takes."""

    size: int = 0
    is_all: bool = False  # whether Triton may take none, since it would add barriers


def _compiled(kernel: Any, given: tuple[Any, ...], options: Any, shared: Shared) -> Any:
    """Triton has no option for more shared memory, so the size is set before the kernel loads."""
    from triton.compiler import make_backend

    compiled = kernel.warmup(*given, grid=(1,), **options)
    if shared.size and not hasattr(compiled, "has_own_shared"):
        if shared.is_all and compiled.metadata.shared:
            raise RuntimeError(f"Triton uses the shared memory of {kernel.__name__} itself")
        compiled.has_own_shared = True  # Triton keeps the kernel, and its size must grow only once
        size = ceil_div(compiled.metadata.shared, 16) * 16 + shared.size
        compiled.metadata = metadata = compiled.metadata._replace(shared=size)
        compiled.packed_metadata = make_backend(metadata.target).pack_metadata(metadata)
    return compiled


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Any, ...],
    counts: tuple[Any, ...],
    constants: tuple[Any, ...],
    shared: Shared = Shared(),  # noqa: B008
    /,
    **options: int | None,
) -> None:
    """Run `kernel(*tensors, *counts, *constants)` on the current stream; `options` are Triton's.

    Entries of `tensors` and `counts` may also be None or tuples, and the former descriptors.
    The grid has one side, `programs` long, because CUDA limits the other two sides to 65,535.
    """
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"these tensors need {programs:,} blocks of {kernel.__name__}, and CUDA launches at "
            f"most {MAX_PROGRAMS:,}: split them into parts"
        )
    if programs:
        if any(hasattr(tensor, "block_shape") for tensor in tensors):  # Triton's or Gluon's
            replay.bind_context()
        # The kernels are written for fused multiply-adds, which Triton 3.10 turns off by default.
        options.setdefault("enable_fp_fusion", True)
        given = *tensors, *counts, *constants
        if (launches := _rehearsal.get()) is not None:
            key = repr((kernel, _types(tensors), constants, options))
            launches[key] = lambda: _compiled(kernel, given, options, shared).run  # loads it
            return
        if shared.size and not interpreting():
            _compiled(kernel, given, options, shared)
        compiled = kernel[(programs,)](*given, **options)
        replay.note(replay.Launch(compiled, programs, tensors, (*counts, *constants)))
