"""The C allocator's settings, which a command may change because the process is its own."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # of glibc's `mallopt`


def keep_freed_memory() -> None:
    """Otherwise glibc returns each step's temporaries to the system, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
