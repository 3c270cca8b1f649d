"""NumPy's `.npz` archives: written atomically, read whole and without pickle."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshfuse.files import PathLike, drafted
from meshfuse.graphcast.errors import InputError

Arrays = dict[str, NDArray[Any]]

MAX_BYTES = 16 << 30
# What zipfile and NumPy raise for damaged bytes; the last three come from an array's header.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)
_DAMAGE_IN_HEADER = (MemoryError, SyntaxError, tokenize.TokenError)


def read_archive(path: PathLike) -> Arrays:
    """Every array, each verified by its checksum."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise ValueError(f"it holds {size >> 30} GiB, past the limit of {MAX_BYTES >> 30}")
            for member in archive.infolist():
                with archive.open(member) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                    if file.read(1):  # the checksum is verified at the member's end
                        raise ValueError(f"{member.filename} is longer than its header says")
                arrays[member.filename.removesuffix(".npy")] = array
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except _DAMAGE + _DAMAGE_IN_HEADER as error:
        raise InputError(f"cannot read {str(path)!r} as a .npz archive: {error}") from error
    return arrays


def write_archive(path: PathLike, arrays: Mapping[str, Any]) -> None:
    with drafted(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def section(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose keys start with `prefix` and a colon, under the rest of their keys."""
    start = f"{prefix}:"
    return {key.removeprefix(start): a for key, a in arrays.items() if key.startswith(start)}


def prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}:{key}": value for key, value in arrays.items()}
