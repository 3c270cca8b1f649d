from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, EDGES, WIDTH, Traced, check, graph, rand, weight

from meshfuse.passes.context import Context

pytestmark = pytest.mark.usefixtures("separate_layers")


def two_layers(dtype=torch.float32):
    sizes = [(EDGES, WIDTH), (48, WIDTH), (48,), (16, 48), (16,)]
    return [rand(*size, dtype=dtype, scale=0.5) for size in sizes]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_that_was_split_by_hand(dtype):
    def fn(x, e, senders, receivers, w, b):
        we, ws, wr = w.split(WIDTH, 1)
        return F.silu(F.linear(e, we, b) + (x @ ws.T)[senders] + (x @ wr.T)[receivers])

    parameters = weight(WIDTH, 3 * WIDTH, dtype=dtype), rand(WIDTH, dtype=dtype)
    backend = check(fn, (*graph(dtype=dtype), *parameters))
    assert "fused 1 linears and 2 gathers" in str(backend.report)
    assert "merged 2 linears of one input" in str(backend.report)
    assert not backend.calls("index_put")


def test_several_products_biases_and_a_dense_addend():
    def fn(x, e, senders, receivers, w, v, b):
        h = F.linear(e, w, b)
        h += e.sin() @ v
        return F.gelu(b + (e + h) + x[senders]), x

    backend = check(fn, (*graph(), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), rand(WIDTH)))
    assert "fused 2 linears and 1 gathers" in str(backend.report)


def test_a_concatenation_is_never_built():
    def fn(a, b, w):
        return F.linear(torch.cat([a, b, a], -1), w).relu()

    backend = check(fn, (rand(EDGES, 8), rand(EDGES, 32), weight(16, 48)))
    assert all(EDGES not in node.meta["val"].shape for node in backend.calls("cat"))


@pytest.mark.parametrize("shown", ["pre", "hidden"])
def test_an_intermediate_that_is_returned_ends_the_run(shown):
    def fn(x, w, b, v, c):
        pre = F.linear(x, w, b)
        hidden = F.silu(pre)
        return F.linear(hidden, v, c), {"pre": pre, "hidden": hidden}[shown]

    assert "fused 2" not in str(check(fn, two_layers()).report)


def test_a_hooked_intermediate_gets_its_gradient():
    def fn(x, w, b, v, c):
        hidden = F.silu(F.linear(x, w, b))
        hidden.register_hook(lambda grad: grad * 3)
        return F.linear(hidden, v, c)

    check(fn, two_layers(), fullgraph=False)


def test_a_users_function_in_the_run_keeps_its_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def fn(x, w, b, v, c):
        return F.linear(Reverse.apply(F.silu(F.linear(x, w, b))), v, c).relu()

    assert check(fn, two_layers()).applied == {"affine": 2}


def test_a_run_stops_at_a_switch_of_mode():
    def fn(x, w, b, v, c):
        with torch.no_grad():
            hidden = F.silu(F.linear(x, w, b))
        pre = F.linear(hidden, v, c)
        with torch.no_grad():
            return F.linear(hidden, v), pre.relu()

    backend = check(fn, two_layers())
    assert backend.applied == {"affine": 1}
    assert "switch of mode" in backend.reasons("affine")


def test_a_float32_island_in_autocast():
    def fn(x, w, b, v, c):
        hidden = F.silu(F.linear(x, w, b))
        with torch.autocast(DEVICE, enabled=False):
            return F.linear(hidden.to(v.dtype), v, c).tanh()

    backend = check(fn, two_layers(), context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3)
    assert backend.applied == {"affine": 1}


@pytest.mark.parametrize(
    ("between", "linears"),
    [
        (lambda hidden, dtype: hidden.to(dtype), 2),
        (lambda hidden, dtype: hidden if dtype == torch.float64 else hidden.bfloat16(), 1),
        (lambda hidden, dtype: hidden.to(dtype, copy=True).mul_(2), 1),
    ],
    ids=["as T5 does", "rounded", "written"],
)
def test_a_cast_that_autocast_undoes(between, linears):
    def fn(x, w, b, v, c):
        return F.linear(between(F.silu(F.linear(x, w, b)), v.dtype), v, c)

    backend = check(fn, two_layers(), context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3)
    assert f"fused {linears} linears" in str(backend.report)


def test_a_weight_written_on_the_way_declines():
    def fn(x, w, b, v, c):
        pre = F.linear(x, w, b)
        w.mul_(2)
        return F.linear(pre.relu(), v, c)

    backend = check(fn, [tensor.detach() for tensor in two_layers()])
    assert "may be written on the way" in backend.reasons("affine")


@pytest.mark.parametrize("shape", [(WIDTH, 1), (1, WIDTH), (1,), (2, WIDTH, WIDTH)])
def test_an_addend_that_broadcasts_is_added_where_the_program_said(shape):
    check(
        lambda x, w, b: (x @ w + b).relu(), (rand(WIDTH, WIDTH), rand(WIDTH, WIDTH), rand(*shape))
    )


def test_one_tensor_in_several_roles():
    def fn(x):
        h = (x @ x).relu()
        twice = F.linear(h, h)
        return F.silu(twice + twice)

    check(fn, (weight(WIDTH, WIDTH),))


def test_strided_and_misaligned_operands():
    def fn(x, w, b, v):
        return F.linear(F.silu(F.linear(x.T[:, 1:33], w[::2, 1:], b[1::2])), v.T).sum()

    arguments = rand(40, EDGES), weight(32, 33), rand(32), weight(16, 8)
    assert check(fn, [t.detach().half().requires_grad_() for t in arguments]).applied["affine"]


def test_nan_comes_out_of_relu():
    x, w = rand(EDGES, WIDTH, grad=False), weight(8, WIDTH, grad=False)
    x[3, 5] = torch.nan
    backend = Traced()
    out = torch.compile(lambda x, w: F.linear(x, w).relu(), backend=backend)(x, w)
    assert backend.calls("matmul_forward")
    assert out.isnan().any(1).nonzero().tolist() == [[3]]


def test_a_deep_product_is_left_to_the_library():
    backend = check(lambda x, w: F.linear(x, w).relu(), (rand(4, 4096), weight(8, 4096)), {})
    assert "cuBLAS is faster" in backend.reasons("affine")


def test_an_activation_before_pointwise_work_is_inductors():
    def fn(x, w, b, *_):
        return F.silu(F.linear(x, w, b)) * b

    assert "Inductor fuses" in check(fn, two_layers(torch.half), {}).reasons("affine")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [F.relu, F.silu, F.gelu])
def test_one_layer_is_one_kernel_and_its_backward_one_pass(dtype, activation):
    backend = check(lambda x, w, b, *_: activation(F.linear(x, w, b)), two_layers(dtype), {})
    assert backend.calls("matmul_forward")
    assert backend.calls("activation_backward")
    assert not backend.calls("sum")


@pytest.mark.parametrize("rows", [(1,), (1, 1), (2, EDGES)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b, c: F.linear(x, w) + c,
        lambda x, w, b, c: c[0] + F.linear(x, w, b),
        lambda x, w, b, c: 2 + (F.linear(x, w) - 0.5),
        lambda x, w, b, c: F.linear(x, w, b).add_(c).add(1).relu(),
    ],
)
def test_a_constant_joins_the_bias(fn, rows):
    operands = rand(*rows, WIDTH), weight(48, WIDTH), rand(48), rand(1, 48)
    backend = check(fn, operands, {}, eps=3e-7)
    assert backend.applied == {"affine": 1}
    assert all(add.meta["val"].shape == (48,) for add in backend.calls("add"))


def test_a_row_that_another_linear_computes():
    def fn(x, w, b, v, c):
        row = F.linear(x[:1], w)
        return F.silu(row + F.linear(x, w, b)), F.linear(x[1:2], w) + F.linear(x.sin(), w)

    check(fn, two_layers())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_vocabulary_of_odd_size_is_written_as_it_is(dtype):
    operands = rand(2, EDGES, WIDTH, dtype=dtype), weight(301, WIDTH, dtype=dtype)
    backend = check(F.linear, operands, {})
    assert backend.calls("matmul_forward")[0].meta["val"][0].shape == (2 * EDGES, 301)
    assert all(size % 8 == 0 for mm in backend.calls("mm") for size in mm.meta["val"].shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_odd_widths_at_the_ends_are_padded(dtype, dynamic):
    def fn(a, b, w, v, c):
        return F.linear(F.silu(F.linear(torch.cat([a, b], -1), w)), v, c)

    sizes = [(2, EDGES, 18), (2, EDGES, 3), (WIDTH, 21), (11, WIDTH), (11,)]
    backend = check(fn, [rand(*size, dtype=dtype, scale=0.5) for size in sizes], dynamic=dynamic)
    assert backend.calls("matmul_forward")[0].args[0][0].meta["val"].shape[1] == 24
    assert bool(backend.calls("matmul_backward")) == (dtype != torch.float32)


def test_padding_keeps_an_infinite_row_to_itself():
    x, w, v = (t.half() for t in (rand(EDGES, 5), weight(WIDTH, 5), weight(3, WIDTH)))
    x = x.index_fill(0, torch.tensor(7, device=DEVICE), torch.inf)
    out = torch.compile(lambda x, w, v: F.linear(F.silu(F.linear(x, w)), v), backend=Traced())(
        x, w, v
    )
    assert out.isfinite().all(1).tolist() == [row != 7 for row in range(EDGES)]


def test_half_gelu_is_right_to_the_last_bit_or_so():
    z = torch.linspace(-12, 12, 8000).view(-1, 8).to(DEVICE, torch.half).requires_grad_()
    identity = torch.eye(8).to(z)
    ours = torch.compile(lambda z: F.gelu(F.gelu(z @ identity) @ identity), backend=Traced())
    exact = F.gelu(F.gelu(z.double()).half().double())
    torch.testing.assert_close(ours(z).double(), exact, rtol=2e-3, atol=1e-6)
    slopes = (torch.autograd.grad(out.sum(), z)[0] for out in (ours(z), exact))
    torch.testing.assert_close(*slopes, rtol=4e-3, atol=1e-5)


def test_a_bias_before_a_residual_and_a_norm_joins_its_product():
    def fn(x, w, b):
        total = x @ w + b + x
        centred = total - total.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    backend = check(fn, (rand(EDGES, WIDTH), weight(WIDTH, WIDTH), rand(WIDTH)), {})
    assert backend.applied == {"affine": 1, "norm": 1}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("lead", "fused"), [((2, 5), 1), ((5, 2), 0)])
def test_a_linear_between_two_views(lead, fused, dynamic):
    def fn(x, w, b):
        shape = (*(x.shape[:2] if fused else lead), w.shape[1])
        return F.gelu(torch.addmm(b, x.view(-1, x.size(-1)), w).view(shape))

    backend = check(fn, (rand(2, 5, WIDTH), weight(WIDTH, 48), rand(48)), dynamic=dynamic)
    assert backend.applied.get("affine", 0) == fused


@pytest.mark.parametrize(
    ("pieces", "trained", "options", "needs_size"),
    [
        (3, (True, True), {}, True),
        (2, (True, True), {}, False),
        (3, (False, True), {}, False),
        (3, (False, False), {}, False),
        (3, (True, True), {"triton.cudagraphs": True}, False),
    ],
)
def test_training_on_many_pieces_needs_a_size(monkeypatch, pieces, trained, options, needs_size):
    def fn(w, v, *xs):
        return F.linear(F.silu(F.linear(torch.cat(xs, -1), w)), v)

    monkeypatch.setattr(Context, "require_large", require_large := Mock())  # a CPU passes it
    weights = weight(WIDTH, pieces * WIDTH, grad=trained[0]), weight(WIDTH, WIDTH, grad=trained[1])
    xs = [rand(EDGES, WIDTH, grad=False) for _ in range(pieces)]
    check(fn, [operand.half() for operand in (*weights, *xs)], options)
    assert require_large.called == needs_size


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "fused"), [(1 << 14, False), (1 << 15, True)])
def test_many_small_pieces_stay_joined_where_launches_count(rows, fused):
    def fn(w, v, *xs):
        return F.linear(F.silu(F.linear(torch.cat(xs, -1), w)), v)

    sizes = [(128, 3 * 128), (128, 128), *[(rows, 128)] * 3]
    operands = [rand(*size, dtype=torch.half, scale=0.1) for size in sizes]
    backend = check(fn, operands, {})
    assert ("affine" in backend.applied) == fused
    assert ("4.0 MiB is too small" in backend.reasons("affine")) != fused
