"""`affine` without compiling, and the kernels of a single layer."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, Traced, assert_same, rand, weight

from meshfuse.ops import affine, cublas
from meshfuse.ops.activations import ACTIVATIONS
from meshfuse.ops.functional import dispatch


@pytest.fixture(autouse=True)
def always_the_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_EAGER_BYTES", 0)


def plain(x, w, b=None, activation=None):
    return ACTIVATIONS.get(activation, lambda pre: pre)(F.linear(x, w, b))


def assert_as_pytorch(arguments, activation, **kwargs):
    def ours(*tensors):
        out = affine(*tensors, activation=activation)
        history = out.grad_fn, out.grad_fn.next_functions[0][0]
        assert "Affine" in str(history)
        return out

    assert_same(lambda *t: plain(*t, activation=activation), arguments, lambda _: ours, **kwargs)


def layer(rows, depth, width, dtype):
    return (
        rand(*rows, depth, dtype=dtype),
        weight(width, depth, dtype=dtype),
        rand(width, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_the_one_named(activation, dtype):
    assert_as_pytorch(layer((3, 20), 32, 72, dtype), activation)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("rows", "depth", "width", "activation"),
    [
        (3, 264, 72, "silu"),
        (40, 264, 72, "silu"),
        (70, 264, 300, "gelu"),
        (200, 21, 11, "relu"),
        (200, 16, 1201, None),
        (1030, 24, 227, "silu"),
        (1100, 72, 126, None),
    ],
)
def test_few_rows_and_odd_sizes(rows, depth, width, activation, dtype, monkeypatch):
    monkeypatch.setattr("meshfuse.kernels.matmul.epilogue.multiprocessors", lambda device: 8)
    assert_as_pytorch(layer((rows,), depth, width, dtype), activation)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_a_bias_that_is_aligned_to_eight_bytes(activation):
    x, w, b = (t.detach() for t in layer((64,), 256, 64, torch.half))
    shifted = torch.cat([b[:4], b])[4:]
    torch.testing.assert_close(affine(x, w, shifted, activation), affine(x, w, b, activation))


@pytest.mark.parametrize(("rows", "depth", "width"), [(4, 256, 64), (300, 512, 520), (64, 256, 77)])
def test_nan_comes_out_of_relu(rows, depth, width):
    x, w, b = (t.detach() for t in layer((rows,), depth, width, torch.half))
    x[3, 5] = torch.nan
    assert affine(x, w, b, "relu").isnan().all(1).nonzero().tolist() == [[3]]


def test_an_epilogue_that_swallows_nan_is_not_used(monkeypatch):
    def swallowing(bias, left, right, is_gelu, out):
        torch.addmm(bias, left, right, out=out).relu_().nan_to_num_(0)

    monkeypatch.setattr(cublas, "_keeps_nan", {})
    monkeypatch.setattr("meshfuse.internals.addmm_activation", swallowing)
    x, w, b = (t.detach() for t in layer((5,), 16, 8, torch.float32))
    x[3, 5] = torch.nan
    ours = cublas.cublas_activation(x, w, b, "relu")
    torch.testing.assert_close(ours, plain(x, w, b, "relu"), equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_gradient_of_a_gradient(activation):
    x, _, b = layer((16,), 16, 16, torch.float32)

    def second(function):
        [grad] = torch.autograd.grad(function(x, x, b, activation).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, b))

    torch.testing.assert_close(second(affine), second(plain), rtol=1e-4, atol=1e-3)


def test_autocast_and_no_bias():
    arguments = layer((20,), 32, 16, torch.float32)[:2]
    assert_as_pytorch(
        arguments, "silu", context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3
    )


def test_under_compile():
    backend = Traced()
    ours = torch.compile(lambda *t: affine(*t, "silu"), backend=backend, fullgraph=True)
    assert_same(lambda *t: plain(*t, "silu"), layer((20,), 32, 16, torch.float32), lambda _: ours)
    assert backend.calls("activation_backward")


@pytest.mark.parametrize("shape", [(32,), (0, 32)])
def test_what_the_kernels_do_not_take(shape):
    x, (_, w, b) = rand(*shape), layer((1,), 32, 16, torch.float32)
    torch.testing.assert_close(affine(x, w, b, "silu"), plain(x, w, b, "silu"))


def test_bad_arguments_are_named():
    x, w, b = layer((4,), 32, 16, torch.float32)
    with pytest.raises(ValueError, match="'tanh'"):
        affine(x, w, b, "tanh")
    with pytest.raises(RuntimeError, match="4x32 and 16x32"):
        affine(x, w.T, None, "relu")


def test_gelu_keeps_its_relative_accuracy_far_into_the_tail():
    x = torch.linspace(-4, 8, 64 * 16, device=DEVICE).half().view(64, 16)
    x[0, :3] = torch.tensor([-6e4, 6e4, -20])
    out = affine(x, torch.eye(16, device=DEVICE, dtype=torch.half), activation="gelu")
    torch.testing.assert_close(out.double(), F.gelu(x.double()), rtol=5.1e-4, atol=3e-8)
