"""What PyTorch's disk caches have to know, so that they never hand back stale code."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.workarounds.cached_floats import may_fix_a_float


@functools.cache
def _source_hash() -> str:
    """The caches know our operators by name only, and would keep an old backward."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@contextmanager
def sound_caches(module: GraphModule) -> Iterator[None]:
    """For the time of compiling `module`. Inductor's cache, which sees the values, stays on."""
    bypass = internals.without_autograd_cache if may_fix_a_float(module) else nullcontext
    with internals.tagged_caches(f"meshfuse-{_source_hash()}"), bypass():
        yield
