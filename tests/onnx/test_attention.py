"""Spelled-out attention that PyTorch's kernel would change, or could not run."""

import pytest
import torch
from support import Traced
from support.onnx.graphs import parse, random_inputs, save
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshfuse.onnx import load


def attention(folder, weights="w = Softmax(s)"):
    inputs = ", ".join(f"float[2, 3, L, 8] {name}" for name in "qkv")
    body = f"t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) {weights} y = MatMul(w, v)"
    path = save(folder, parse(f"({inputs}) => (float[] y) {{ {body} }}", 19))
    return load(path), random_inputs(path)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_query_of_nan_stays_nan_among_few_keys(tmp_path, dynamic):
    (model, inputs), backend = attention(tmp_path), Traced()
    inputs[0][0, 0, 1, 1] = torch.nan
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    torch.testing.assert_close(compiled(*inputs), model(*inputs), equal_nan=True)
    assert backend.applied == {"attention": 1}


def test_quantised_weights_stay_quantised(tmp_path):
    model, inputs = attention(tmp_path, "p = Softmax(s) e = Cast<to=17>(p) w = Cast<to=1>(e)")

    def unsaturated(q, k, v):
        return (q @ k.mT).softmax(-1).to(torch.float8_e4m3fn).float() @ v

    backend = Traced()
    result = torch.compile(unsaturated, backend=backend)(*inputs)
    torch.testing.assert_close(result, model(*inputs)[0])
    assert "quantised" in backend.reasons("attention")


@pytest.mark.parametrize("inside", [False, True])
def test_a_program_that_restricts_the_kernels(tmp_path, inside):
    model, inputs = attention(tmp_path)

    def restricted():
        return sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)

    def switching(*inputs):
        with restricted():
            return model(*inputs)

    backend = Traced()
    if inside:
        result = torch.compile(switching, backend=backend, fullgraph=True)(*inputs)
    else:
        with restricted():
            result = torch.compile(model, backend=backend)(*inputs)
    torch.testing.assert_close(result, model(*inputs))
    assert "restricts" in backend.reasons("attention")
