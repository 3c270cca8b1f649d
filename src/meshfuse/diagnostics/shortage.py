"""Running out of memory in one of the variants that `compare` measures."""

import gc
import re
from collections.abc import Callable
from typing import Any

import torch

_MESSAGES = re.compile(r"DefaultCPUAllocator|out of memory|CUBLAS_STATUS_ALLOC_FAILED")


class ShortageError(Exception):
    def __init__(self, variant: str) -> None:
        self.variant = variant


def _is_shortage(error: BaseException) -> bool:
    """The CPU's allocator has no exception of its own, and the compiler wraps the GPU's."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    inner = getattr(error, "inner_exception", None)
    return is_typed or bool(_MESSAGES.search(str(error)) or (inner and _is_shortage(inner)))


def attempt(variant: str, step: Callable[[], Any]) -> Any:
    """`step()`, or `ShortageError` if memory runs out."""
    try:
        return step()
    except (RuntimeError, MemoryError) as error:
        if _is_shortage(error):
            raise ShortageError(variant) from error
        raise


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
