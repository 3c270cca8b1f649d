"""Leaving the GPU's memory to other processes."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_WORTH_MOVING = 32 << 20  # bytes
_WORTH_COLLECTING = 256 << 20
# CUDA, cuBLAS and Triton report a lack of memory with errors of other classes than PyTorch's.
_SHORTAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_shortage(error: BaseException | None) -> bool:
    """Whether `error`, or one that it wraps, says that memory ran out."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_named = any(words in str(error) for words in _SHORTAGES)
    return is_named or is_shortage(error.__cause__ or error.__context__)


def release(*, compiled_code: bool = False) -> None:
    """Hand unused GPU memory back. With `compiled_code`, also that of the CUDA graphs.

    Collecting garbage takes a good part of a second, so it is done only if much is still held.
    """
    if not torch.cuda.is_initialized():
        return
    torch.cuda.empty_cache()
    if torch.cuda.memory_reserved() > _WORTH_COLLECTING:
        if compiled_code:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def parked(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep the data of large tensors in the host's memory during the block.

    The tensors stay the same objects, so compiled code accepts them afterwards. They must not be
    read inside the block.
    """
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    large = [s for s in storages.values() if s.nbytes() >= _WORTH_MOVING and s.resizable()]
    views = [torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in large]
    copies = [view.to("cpu", copy=True) for view in views]
    for storage in large:
        storage.resize_(0)
    release()
    yield
    for storage, view, copy in zip(large, views, copies, strict=True):
        storage.resize_(len(copy))
        view.copy_(copy)
