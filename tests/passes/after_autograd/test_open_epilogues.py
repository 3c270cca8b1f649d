import re

import pytest
import torch
import torch.nn.functional as F
import triton
from support import DEVICE, compile_for_real, error, evaluate, rand, weight, without_inductor
from torch._inductor.utils import run_and_get_code
from triton.backends.compiler import GPUTarget

from meshfuse import internals
from meshfuse.passes import profit
from meshfuse.passes.after_autograd import open_epilogues

NOTE = "opened a matmul's epilogue"


class AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@pytest.fixture(autouse=True)
def any_size_in_tf32(monkeypatch):
    monkeypatch.setattr(open_epilogues, "is_hopper_gpu", lambda device: True)
    monkeypatch.setattr(profit, "EPILOGUE_MIN_BYTES", 0)
    monkeypatch.setattr(internals, "allows_tf32", lambda: True)


@pytest.fixture
def options(monkeypatch):
    """On a CPU, Inductor then generates Triton's code too, for the interpreter."""
    if DEVICE == "cuda":
        return {}
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard())
    return {"cpu_backend": "triton"}


def energy(x, w, b, v):
    return (F.linear(x, w, b).sigmoid() @ v).sigmoid().sum()


def slope(*given):
    return torch.func.grad(energy)(*given)


def operands(depth=50):
    return [rand(70, depth), weight(64, depth), rand(64), weight(80, 64).T]


def test_the_activations_derivatives_are_in_the_matmuls_kernels(options):
    def wrap(fn):
        compiled = compile_for_real(fn, options=options)
        return lambda x, *rest: torch._dynamo.mark_dynamic(x, 0) or compiled(x, *rest)

    given = operands()
    (results, _, grads), code = run_and_get_code(evaluate, slope, given, wrap)
    exact = evaluate(slope, given, wide=True)
    for ours, truth in zip(results + grads, exact[0] + exact[2], strict=True):
        assert error(ours, truth) < 2**-10  # the distance between two TF32 numbers
    for text in code:  # forward and backward
        assert re.search(r"triton_tem_\w*sigmoid_backward", text)

    given[0].data.view(torch.int32)[3, 5] = 0x7FFFFFFF  # a GPU's NaN, which rounding could wrap
    assert wrap(slope)(*given).isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("case", ["taken", "no gradient", "deep", "float32"])
def test_other_matmuls_are_left_to_cublas(case, monkeypatch, caplog):
    if case == "float32":
        monkeypatch.setattr(internals, "allows_tf32", lambda: False)
    if case == "deep":
        monkeypatch.setattr(profit, "EPILOGUE_MAX_DEPTH", 32)
    with without_inductor(), caplog.at_level("INFO", "meshfuse"):
        compile_for_real(energy if case == "no gradient" else slope, options={})(*operands())
    assert (NOTE in caplog.text) == (case == "taken")
