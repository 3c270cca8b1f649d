"""The versions and devices that a measurement, or a bug report, depends on."""

import importlib
import platform
from importlib import metadata

import torch

from meshfuse import __version__, internals, versions
from meshfuse.diagnostics.cache_folders import why_unwritable
from meshfuse.kernels.runtime.limits import triton_installed, why_no_kernels


def describe() -> dict[str, str]:
    compiler = "unknown" if why_unwritable() else internals.cpp_compiler() or "none"
    facts = {
        "meshfuse": __version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "Triton": importlib.import_module("triton").__version__ if triton_installed() else "none",
        "NumPy": metadata.version("numpy"),
        "C++ compiler": compiler,
        "CPU": f"{platform.machine()}, {torch.get_num_threads()} threads, {platform.system()}",
        "GPU": "none",
    }
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        memory = f"{card.total_memory / 2**30:.0f} GiB"
        facts["GPU"] = f"{card.name}, {memory}, compute capability {card.major}.{card.minor}"
    return facts


def untested_versions() -> list[str]:
    """A sentence for PyTorch and for Triton, if its version lies outside the tested range."""
    packages = ["torch", "triton"] if triton_installed() else ["torch"]
    found = ((name, str(importlib.import_module(name).__version__)) for name in packages)
    return [reason for name, version in found if (reason := versions.why_untested(name, version))]


def why_cannot_compile() -> str | None:
    """What stops `torch.compile`, with any backend, on the device that this machine would use."""
    if problem := why_unwritable():
        return problem
    if torch.cuda.is_available() and not triton_installed():
        return "Triton is missing, and a GPU needs it: pip install triton"
    if internals.cpp_compiler() is None:
        return "No C++ compiler was found, and torch.compile needs one: install g++, or set CXX"
    return None


def why_algebra_only() -> str | None:
    """Why the fused kernels will not run here."""
    if not torch.cuda.is_available():
        missing = "" if triton_installed() else " (and Triton is not installed)"
        return f"PyTorch sees no GPU{missing}"
    return why_no_kernels(torch.device("cuda"), torch.float32)
