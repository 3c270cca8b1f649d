"""PyTorch's compile caches, and the files of `aot_compile`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch


def tagged_caches(tag: str) -> AbstractContextManager[None]:
    """Add `tag` to the keys of PyTorch's compile caches."""
    config: Any = torch.compiler.config
    patch: AbstractContextManager[None] = config.patch(cache_key_tag=config.cache_key_tag + tag)
    return patch


def without_autograd_cache() -> AbstractContextManager[None]:
    """Switch AOTAutograd's cache off, so that it traces again and adds its guards again."""
    from torch._functorch import config

    flags = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    patch: AbstractContextManager[None] = config.patch(flags)
    return patch


def is_precompiling() -> bool:
    """Whether PyTorch stores Inductor's result, to call it later in the place of the backend's."""
    from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache

    return should_bundle_autograd_cache()


def store_as(wrapper: Callable[..., Any], compiled: Callable[..., Any]) -> None:
    """Have `aot_compile` store `compiled` in the place of `wrapper`, which its file then lacks."""
    vars(wrapper)["serialize"] = getattr(compiled, "serialize", None)


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def set_default_cache_folder() -> None:
    """Set `TORCHINDUCTOR_CACHE_DIR` to PyTorch's default, even if that cannot be made."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    cache_dir()
