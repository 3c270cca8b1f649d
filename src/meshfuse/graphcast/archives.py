"""GraphCast's `.npz` archives, whose keys fall into sections."""

from collections.abc import Mapping
from typing import Any

from meshfuse.archives import Arrays, read_arrays
from meshfuse.files import PathLike
from meshfuse.graphcast.errors import InputError


def read_archive(path: PathLike) -> Arrays:
    return read_arrays(path, InputError)


def section(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose keys start with `prefix` and a colon, under the rest of their keys."""
    start = f"{prefix}:"
    return {key.removeprefix(start): a for key, a in arrays.items() if key.startswith(start)}


def prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}:{key}": value for key, value in arrays.items()}
