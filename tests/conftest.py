import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    torch.set_num_threads(1)  # the workers of pytest-xdist share the cores
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each new process probes for seconds


def pytest_configure():
    """Mend Triton's interpreter, which broadcasts a comparison of scalars in their own dtype.

    From Triton 3.9 it then refuses a mask such as `(row < rows) & (part == 0)`, which compiles.
    """
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def keeping_booleans(builder, kind, scalar):
        is_boolean = scalar.data.dtype == bool
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    InterpreterBuilder.create_splat = keeping_booleans


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def plain_cpu(monkeypatch):
    """A CPU as users have it: without Triton's interpreter, and so without kernels."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
