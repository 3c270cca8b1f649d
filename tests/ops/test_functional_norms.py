"""`layer_norm` and `rms_norm` without compiling, and their modules."""

import timeit

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, Traced, assert_same, error, rand

import meshfuse
from meshfuse.kernels.norm import few_rows
from meshfuse.ops import layer_norm, rms_norm
from meshfuse.ops.functional import dispatch

LEAST = dispatch.MIN_EAGER_BYTES


@pytest.fixture(autouse=True)
def always_the_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_EAGER_BYTES", 0)


def assert_as_pytorch(call, arguments, **kwargs):
    """`call(norms, *arguments)`, where `norms` has layer_norm and rms_norm."""

    def ours(_):
        def run(*tensors):
            out = call(meshfuse.ops, *tensors)
            assert not out.numel() or "FunctionalNorm" in str(_history(out))
            return out

        return run

    assert_same(lambda *tensors: call(F, *tensors), arguments, ours, **kwargs)


def _history(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [following for following, _ in node.next_functions if following]
    return nodes


SHAPES = {
    "no rows": (0, 16),
    "width one": (5, 1),
    "a vector": (24,),
    "rows that fill no tile": (3, 37, 40),
    "many narrow rows": (2100, 65),
    "an odd width": (9, 513),
    "the widest of few rows": (3, 8000),
    "rows held in several tiles": (3, 9000),
    "rows that the cache holds": (5, 12_000),
    "backward in two passes": (18, 16_400),
    "both in two passes": (3, 123_479),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", SHAPES)
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_every_regime(kind, regime, dtype):
    shape = SHAPES[regime]
    x, w, b = (rand(*size, dtype=dtype) for size in (shape, shape[-1:], shape[-1:]))
    if kind == "layer":
        assert_as_pytorch(lambda f, x, w, b: f.layer_norm(x + 3, shape[-1:], w, b), (x, w, b))
    elif regime != "width one":  # whose gradient is all rounding
        assert_as_pytorch(lambda f, x, w: f.rms_norm(x, shape[-1:], w), (x, w))


@pytest.mark.parametrize("width", [1, 40, 384, 1000, 2048, 3000, 5000])
def test_the_sweep_over_many_rows(width, monkeypatch):
    monkeypatch.setattr(few_rows, "MAX_ROWS", 0)
    x, w, b = (rand(*size) for size in ((21, width), (width,), (width,)))
    assert_as_pytorch(lambda f, x, w, b: f.layer_norm(x + 3, (width,), w, b), (x, w, b))


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, w, b: f.layer_norm(x, (4, 8), w),
        lambda f, x, w, b: f.layer_norm(x, [4, 8], bias=b, eps=0.5),
        lambda f, x, w, b: f.layer_norm(x, x.shape),
        lambda f, x, w, b: f.layer_norm(x.detach(), (4, 8), w, b.detach()),
        lambda f, x, w, b: f.layer_norm(x.mT, (4,), w[:, 0], b[:, 1]),
        lambda f, x, w, b: f.layer_norm(x, (4, 8), w, b).sum(),
        lambda f, x, w, b: f.layer_norm(x[:1].expand(5, 4, 8), (4, 8), w, b).mul_(2),
        lambda f, x, w, b: f.layer_norm(x[:, -1], (8,), w[0]),
        lambda f, x, w, b: f.rms_norm(x, (4, 8), w, 0.5),
        lambda f, x, w, b: f.rms_norm(x / 3000, (8,)),
    ],
)
def test_what_is_present_applies_in_any_layout(call):
    assert_as_pytorch(call, (rand(50, 4, 8), rand(4, 8), rand(4, 8)), eps=1e-6)


def test_the_default_epsilon_is_pytorchs():
    x = rand(4, 8, scale=3e-4, dtype=torch.half)
    torch.testing.assert_close(rms_norm(x, (8,)), F.rms_norm(x, (8,)))


@pytest.mark.parametrize("shifted", range(3))
def test_an_operand_that_starts_one_element_into_a_buffer(shifted):
    aligned = [rand(*size, dtype=torch.half) for size in ((20, 64), (64,), (64,))]
    operands, source = list(aligned), aligned[shifted]
    operands[shifted] = torch.cat([source.new_zeros(1), source.flatten()])[1:].view_as(source)
    outs = [layer_norm(x, (64,), w, b) for x, w, b in (operands, aligned)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, aligned, aligned[0]) for out in outs))


@pytest.mark.parametrize("width", [4, 40_000])
def test_a_large_mean(width):
    x = torch.tensor([40000.0, 40001, 40002, 40003], device=DEVICE).repeat(width // 4)
    expected = x.new_tensor([-1.3416, -0.4472, 0.4472, 1.3416])
    torch.testing.assert_close(layer_norm(x, (width,))[-4:], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 384, 1000, 20_011, 40_000])
def test_a_constant_row_gives_the_bias(width, dtype):
    x = torch.tensor([[0], [0.1], [1000.1], [-54321.7]]).to(DEVICE, dtype).repeat(1, width)
    w, b = rand(width, dtype=dtype), rand(width, dtype=dtype)
    torch.testing.assert_close(layer_norm(x, (width,), w, b), b.expand_as(x), rtol=0, atol=1e-5)


def test_halves_far_from_their_mean():
    x = rand(6, 100, scale=800, dtype=torch.half)
    assert error(layer_norm(x, (100,)), F.layer_norm(x.double(), (100,))) < 5e-4


@pytest.mark.parametrize("width", [8, 40_000])
def test_nan_stays_in_its_row(width):
    x = rand(3, width, grad=False)
    x[1, -1] = torch.nan
    for out in (layer_norm(x, (width,)), rms_norm(x, (width,))):
        assert out.isnan().sum(1).tolist() == [0, width, 0]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_half_input_and_float32_parameters_under_autocast(name):
    arguments = rand(40, 32, dtype=torch.half), rand(32)
    context = lambda: torch.autocast(DEVICE, torch.half)  # noqa: E731
    call = lambda f, x, w: getattr(f, name)(x, (32,), w)  # noqa: E731
    assert_as_pytorch(call, arguments, context=context)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_gradient_of_a_gradient(name):
    def call(f, x, w):
        out = getattr(f, name)(x, (32,), w)
        grads = torch.autograd.grad(out.sin().sum(), (x, w), create_graph=True)
        return grads[0] * grads[1] + out

    assert_as_pytorch(call, (rand(40, 32), rand(32)), eps=1e-6)


def test_function_transforms_go_to_pytorch():
    x = rand(3, 8)
    jacobians = (
        torch.func.jacfwd(lambda x, f=f: f(x, (8,)))(x) for f in (layer_norm, F.layer_norm)
    )
    torch.testing.assert_close(*jacobians)


def test_what_traces_pytorchs_function_traces_ours():
    x, w = rand(6, 8), rand(8)

    def variants(norm):
        def call(x):
            return norm(x, (8,), w).sin()

        def masked(x):
            return call(x[x[:, 0] > 0])

        yield torch.compile(torch.func.grad(lambda x: call(x).sum()), backend="aot_eager")(x)
        yield torch.compile(masked, backend=Traced(), fullgraph=True)(x)
        yield torch.autograd.functional.jacobian(call, x, vectorize=True)
        yield torch.fx.symbolic_trace(lambda x, w: norm(x, (8,), w))(x, w)

    torch.testing.assert_close([*variants(layer_norm)], [*variants(F.layer_norm)])


def test_rms_norm_keeps_pytorchs_layout():
    x = rand(2, 3, 4, 8).contiguous(memory_format=torch.channels_last)
    assert rms_norm(x, (8,)).stride() == F.rms_norm(x, (8,)).stride()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(((9,),), r"normalized_shape=\[9\]"), (((8,), torch.ones(7, device=DEVICE)), r"\[7\]")],
)
def test_bad_arguments_get_pytorchs_errors(arguments, named):
    with pytest.raises(RuntimeError, match=named):
        layer_norm(rand(3, 8), *arguments)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_modules_are_drop_ins(name):
    stock, ours = (
        getattr(nn, name)((2, 8), eps=0.1, device=DEVICE) for nn in (torch.nn, meshfuse.nn)
    )
    torch.nn.init.normal_(stock.weight)
    ours.load_state_dict(stock.state_dict())
    x = rand(5, 2, 8)
    torch.testing.assert_close(ours(x), stock(x))
    compiled = torch.compile(lambda x: x + ours(x), backend=(backend := Traced()), fullgraph=True)
    torch.testing.assert_close(compiled(x), x + stock(x))
    assert "took in the residual" in str(backend.report)


def test_another_backend_gets_the_kernels_too():
    def call(f, x, w):
        return f.layer_norm(x, (32,), w).sin()

    backend = Traced(rules=False)
    ours = lambda _: torch.compile(lambda *t: call(meshfuse.ops, *t), backend=backend, dynamic=True)  # noqa: E731
    assert_same(lambda *t: call(F, *t), (rand(40, 32), rand(32)), ours)
    assert backend.calls("norm_backward")


def test_a_small_call_costs_less_than_twice_pytorchs(plain_cpu, monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_EAGER_BYTES", LEAST)
    arguments = rand(8, 64), (64,), rand(64), rand(64)
    rounds = [
        [timeit.timeit(lambda f=f: f(*arguments), number=50) for f in (layer_norm, F.layer_norm)]
        for _ in range(50)
    ]
    ours, theirs = map(min, zip(*rounds, strict=True))
    assert ours < 2 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width"), [(65_535, 64), (65_536, 64), (4_200_000, 512), (17_500, 123_479)]
)
def test_the_last_of_many_rows_and_the_same_bits(rows, width):
    if torch.cuda.mem_get_info()[0] < 14 * rows * width:
        pytest.skip("needs more free GPU memory")
    x, w = (
        torch.randn(*s, device="cuda", dtype=torch.half).requires_grad_()
        for s in ((rows, width), (width,))
    )

    def last_rows(x):
        out = layer_norm(x, (width,), w)
        grad_x, grad_w = torch.autograd.grad(out, (x, w), x.detach().flip(1))
        return out[-3:].clone(), grad_x[-3:].clone(), grad_w

    whole, alone = last_rows(x), last_rows(x[-3:])
    torch.testing.assert_close(whole[:2], alone[:2])
    assert all(map(torch.equal, whole, last_rows(x)))
