"""NumPy's `.npz` archives: written atomically, read whole and without pickle."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshfuse.files import PathLike, drafted

Arrays = dict[str, NDArray[Any]]

MAX_BYTES = 16 << 30
# What zipfile and NumPy raise for damaged bytes; the last three come from an array's header.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)
_DAMAGE_IN_HEADER = (MemoryError, SyntaxError, tokenize.TokenError)


def read_arrays(path: PathLike, problem: type[Exception]) -> Arrays:
    """Every array, each verified by its checksum. `problem` is raised for a bad file."""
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
        raise problem(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except _DAMAGE + _DAMAGE_IN_HEADER as error:
        raise problem(f"cannot read {str(path)!r} as a .npz archive: {error}") from error
    return arrays


def read_comment(path: PathLike) -> str:
    """Empty for a file that is no archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.decode(errors="replace")
    except _DAMAGE:
        return ""


def write_archive(path: PathLike, arrays: Mapping[str, Any], comment: str = "") -> None:
    """As `np.savez` writes one, which cannot take every name. NumPy ignores the comment."""
    with drafted(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.comment = comment.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asanyarray(array), allow_pickle=False)
