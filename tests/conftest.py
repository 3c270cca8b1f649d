import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    torch.set_num_threads(1)  # the workers of pytest-xdist share the cores
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each new process probes for seconds


def pytest_configure():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        from support import interpreter

        interpreter.keep_booleans()
        interpreter.skip_idle_work()
        interpreter.remember_types()


def pytest_collection_finish(session):
    """Makes compiling quicker, except for the tests with a limit in seconds, which run alone."""
    if all(item.get_closest_marker("timed") for item in session.items):
        return
    from torch._dynamo import guards

    # Dynamo flushes the processor's caches after each compilation, only to log its guards' time.
    guards.profile_guard_manager = lambda *_: 0.0
    # Compiling makes many objects, and each full garbage collection would walk all of PyTorch's.
    gc.freeze()
    gc.set_threshold(50_000)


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


@pytest.fixture
def separate_layers(monkeypatch):
    """As on a GPU other than Hopper, where narrow layers too go to the rule `affine`."""
    name = "meshfuse.passes.fuse.dense_layers.rule.runs_hopper_kernels"
    monkeypatch.setattr(name, lambda device: False)
