"""A `torch.compile` backend for programs on meshes: `model.compile(backend="meshfuse")`."""

import importlib
from importlib import metadata
from typing import TYPE_CHECKING, Any

from meshfuse import versions

try:
    from meshfuse import torch_internals
except (ImportError, AttributeError) as error:
    versions.raise_if_name_is_gone(error)
    raise
versions.explain_missing_names(torch_internals)

if TYPE_CHECKING:
    from meshfuse import nn, ops
    from meshfuse.batching import batched
    from meshfuse.compiler.compare import compare
    from meshfuse.compiler.explain import explain
    from meshfuse.compiler.report import Report

__all__ = ["Report", "batched", "compare", "explain", "nn", "ops"]
__version__ = "0.1.0"

_HOMES = {
    "Report": "compiler.report",
    "batched": "batching",
    "compare": "compiler.compare",
    "explain": "compiler.explain",
}


def __getattr__(name: str) -> Any:
    # Nothing is imported until it is used, so `import meshfuse` adds little to `import torch`.
    if name in ("nn", "ops"):
        return importlib.import_module(f"meshfuse.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"meshfuse.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'meshfuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _backend(module: Any, inputs: Any, **settings: Any) -> Any:
    return importlib.import_module("meshfuse.compiler.backend").compile_graph(
        module, inputs, **settings
    )


_backend.reset = torch_internals.reset_cuda_graphs  # type: ignore[attr-defined]

# Where the package is installed, Dynamo finds the entry point and refuses a second registration.
if not metadata.entry_points(group="torch_dynamo_backends", name="meshfuse"):
    torch_internals.register_backend("meshfuse", _backend)
