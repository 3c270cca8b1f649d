"""An array context on which grudge and MIRGE-Com run unchanged. See docs/arraycontext.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshfuse.arraycontext.context import TorchArrayContext

__all__ = ["TorchArrayContext"]


def __getattr__(name: str) -> Any:
    # Arrays, tracing and the exchange can be imported without the packages that the context needs.
    if name != "TorchArrayContext":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        upstream = importlib.import_module("arraycontext")
    except ModuleNotFoundError as error:
        if error.name != "arraycontext":
            raise
        upstream = None
    if not hasattr(upstream, "NumpyArrayContext"):
        raise ImportError(
            "TorchArrayContext needs a current arraycontext, and the release on PyPI is too old: "
            "install it from https://github.com/inducer/arraycontext"
        )
    return importlib.import_module(f"{__name__}.context").TorchArrayContext
