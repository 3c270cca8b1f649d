"""Loading Triton functions that were printed at run time."""

import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from meshfuse.kernels.graph import pointwise


def load_printed(source: str, **helpers: Any) -> ModuleType:
    """Triton reads a function's source from its file, so the printed code gets one in memory."""
    module = ModuleType(f"meshfuse_stage_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    path = f"<{module.__name__}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    names = {name: getattr(pointwise, name) for name in pointwise.__all__}
    vars(module).update(names, triton=triton, tl=tl, **helpers)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
