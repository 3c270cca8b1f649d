"""Naming a cache folder that cannot be written, which PyTorch's own error does not."""

import os
import tempfile
from contextlib import suppress

from meshfuse import internals

_INDUCTOR, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def why_unwritable() -> str | None:
    """Name a cache folder that cannot be written. PyTorch cannot import its compiler then."""
    if _INDUCTOR not in os.environ:
        with suppress(OSError):  # met again below
            internals.set_default_cache_folder()
    for name in (_INDUCTOR, _TRITON):
        if folder := os.environ.get(name):
            try:
                os.makedirs(folder, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                return f"The cache {folder!r} cannot be written ({error.strerror}): change {name}"
    return None
