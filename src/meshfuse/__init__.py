"""A `torch.compile` backend for programs on meshes: `model.compile(backend="meshfuse")`."""

import importlib
from importlib import metadata
from typing import TYPE_CHECKING, Any

from meshfuse import versions

try:
    from meshfuse import internals
except (ImportError, AttributeError) as error:
    versions.raise_if_name_is_gone(error)
    raise
versions.explain_missing_names(internals)

if TYPE_CHECKING:
    from meshfuse import nn, ops
    from meshfuse.batching import batched
    from meshfuse.diagnostics.compare import compare
    from meshfuse.diagnostics.explain import explain
    from meshfuse.diagnostics.report import Report

__all__ = ["Report", "batched", "compare", "explain", "nn", "ops"]
__version__ = "0.1.0"

_HOMES = {
    "Report": "diagnostics.report",
    "batched": "batching",
    "compare": "diagnostics.compare",
    "explain": "diagnostics.explain",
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


_backend.reset = internals.reset_cuda_graphs  # type: ignore[attr-defined]

# Where the package is installed, Dynamo finds the entry point and refuses a second registration.
if not metadata.entry_points(group="torch_dynamo_backends", name="meshfuse"):
    internals.register_backend("meshfuse", _backend)
