"""The key of meshfuse's source in PyTorch's disk caches.

The caches know our operators by name only. After an upgrade they would hand back an old backward.
"""

import functools
import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from meshfuse import internals


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def keyed_by_our_source(*choices: object) -> AbstractContextManager[None]:
    """`choices` are what decides our work after autograd, and cannot be told from the graph."""
    return internals.tagged_caches(f"meshfuse-{_source_hash()}-{choices}")
