"""The versions and devices that a measurement, or a bug report, depends on."""

import importlib
import os
import platform
import tempfile
from importlib import metadata

import torch

from meshfuse import __version__, torch_internals
from meshfuse.kernels.limits import triton_installed, why_no_kernels


def describe() -> dict[str, str]:
    facts = {
        "meshfuse": __version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "Triton": importlib.import_module("triton").__version__ if triton_installed() else "none",
        "NumPy": metadata.version("numpy"),
        "C++ compiler": "unknown" if why_no_cache() else torch_internals.cpp_compiler() or "none",
        "CPU": f"{platform.machine()}, {torch.get_num_threads()} threads, {platform.system()}",
        "GPU": "none",
    }
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        memory = f"{card.total_memory / 2**30:.0f} GiB"
        facts["GPU"] = f"{card.name}, {memory}, compute capability {card.major}.{card.minor}"
    return facts


def why_no_cache() -> str | None:
    """PyTorch cannot even import its compiler without a folder to write to."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        if folder := os.environ.get(name):
            try:
                os.makedirs(folder, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                return f"The cache {folder!r} cannot be written ({error.strerror}): change {name}"
    return None


def why_cannot_compile() -> str | None:
    """What stops `torch.compile`, with any backend, on the device that this machine would use."""
    if problem := why_no_cache():
        return problem
    if torch.cuda.is_available() and not triton_installed():
        return "Triton is missing, and a GPU needs it: pip install triton"
    if torch_internals.cpp_compiler() is None:
        return "No C++ compiler was found, and torch.compile needs one: install g++, or set CXX"
    return None


def why_algebra_only() -> str | None:
    """Why the fused kernels will not run here."""
    if not torch.cuda.is_available():
        missing = "" if triton_installed() else " (and Triton is not installed)"
        return f"PyTorch sees no GPU{missing}"
    return why_no_kernels(torch.device("cuda"), torch.float32)
