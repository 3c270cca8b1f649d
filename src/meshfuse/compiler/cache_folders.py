"""Saying what is wrong with PyTorch's cache folders, which its own errors do not."""

import os
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from meshfuse import internals

_INDUCTOR, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_HASHED = f"??/c{'[a-z2-7]' * 51}*"  # Inductor's names: the folder may hold a user's files too
_ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SECTION_TABLE = struct.Struct("<40xQ10xHH2x")  # in the header: its start, entry size and entries
_WRITTEN_WITHIN = 5  # seconds; another process may be linking a newer file


def why_unwritable() -> str | None:
    """PyTorch cannot even import its compiler without a folder to write to."""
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


def _damage(path: Path) -> str | None:
    """What a full disk or a crash leaves of a library or a generated module."""
    with path.open("rb") as file:
        status, header = os.fstat(file.fileno()), file.read(_SECTION_TABLE.size)
    if time.time() - status.st_mtime < _WRITTEN_WITHIN:
        return None
    if not any(header):
        return "blank"
    if path.suffix != ".so":
        return None
    if len(header) < _SECTION_TABLE.size:
        return "cut short"
    start, size, count = _SECTION_TABLE.unpack(header)
    is_short = header.startswith(_ELF) and status.st_size < start + size * count
    return "cut short" if is_short else None


def why_damaged() -> str | None:
    """PyTorch replaces a damaged graph, but trusts any library or module that exists."""
    if not (folder := os.environ.get(_INDUCTOR)):
        return None
    for path in chain(*(Path(folder).glob(_HASHED + suffix) for suffix in (".so", ".py"))):
        with suppress(OSError):  # it has just been removed, or is another user's
            if damage := _damage(path):
                name = path.relative_to(folder)
                return f"The cache {folder!r} is damaged ({name} is {damage}): delete that folder"
    return None


@contextmanager
def naming_cache_faults() -> Iterator[None]:
    symptoms = internals.inductor_errors()
    symptoms += AttributeError, ImportError, OSError  # from loading what is in the cache
    try:
        yield
    except symptoms as error:
        if fault := why_unwritable() or why_damaged():
            cause = str(error).partition("\n")[0]
            raise RuntimeError(f"{fault}. Compiling failed with: {cause}") from error
        raise
