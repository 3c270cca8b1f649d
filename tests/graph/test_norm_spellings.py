"""Norms in elementary operations, and the add and the casts before a norm."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, EDGES, WIDTH, check, compile_for_real, rand, weight

from meshfuse.graph.arguments import argument


def mean(x):
    return x.mean(-1, keepdim=True)


def t5(x, w, b):
    h = x * torch.rsqrt(mean(x.to(torch.float32).pow(2)) + 1e-6)
    return w * h.to(w.dtype)


def llama(x, w, b):
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (h * torch.rsqrt(mean(h.pow(2)) + 1e-6)).to(x.dtype)


def gemma(x, w, b):
    h, w = (t if t.dtype == torch.float64 else t.float() for t in (x, w))
    return (h * torch.rsqrt(mean(h * h) + 1e-6) * (1.0 + w)).type_as(x)


def exported(x, w, b):
    d = torch.sub(x, torch.mean(x, [2], True))
    return torch.add(torch.mul(torch.div(d, torch.sqrt(torch.add(mean(d**2.0), 0.1))), w), b)


def old_bert(x, w, b):
    u = mean(x)
    return w * ((x - u) / torch.sqrt(mean((x - u).pow(2)) + 1e-12)) + b


def with_var(x, w, b):
    return w * (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + 0.1) ** 0.5 + b


def with_reciprocal(x, w, b):
    d = x - mean(x)
    return b + (1 / (0.1 + x.var(dim=2, correction=0, keepdim=True)).sqrt()) * d


def over_two_axes(x, w, b):
    d = x - x.mean((-2, -1), keepdim=True)
    return d * (d.square().mean((1, 2), keepdim=True) + 0.1) ** -0.5


def with_var_mean(x, w, b):
    variance, centre = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - centre) * torch.rsqrt(variance + 0.1) * w + b


def native(x, w, b):
    return torch.ops.aten.native_layer_norm.default(x, [WIDTH], w, b, 0.1)[0]


def parameters_outside(x, w, b):
    return (F.layer_norm(x.float(), (WIDTH,)) * w.view(1, 1, -1) + b).to(x.dtype)


SPELLINGS = [t5, llama, gemma, exported, old_bert, with_var, with_reciprocal, over_two_axes]
SPELLINGS += [with_var_mean, native]


def arguments(dtype=torch.float32):
    # The input last: drawn first it would equal the cotangent, and its gradient would cancel.
    return [rand(*size, dtype=dtype) for size in ((WIDTH,), (WIDTH,), (2, EDGES, WIDTH))][::-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fn", [*SPELLINGS, parameters_outside])
def test_a_spelled_out_norm_is_one_kernel(fn, dtype):
    backend = check(fn, arguments(dtype), {"meshfuse.force": True, "meshfuse.disable": ["dedupe"]})
    assert backend.applied == {"norm": 1}
    others = (
        node.meta["val"]
        for node in backend.graphs[0].graph.nodes
        if "aten" in str(node.target) and "view" not in str(node.target)
    )
    assert all(value.numel() <= WIDTH for value in others)


@pytest.mark.parametrize("fn", [t5, exported])
def test_with_dynamic_shapes(fn):
    assert check(fn, arguments(), dynamic=True).applied == {"norm": 1}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b: (x - mean(x)) / (x.var(-1, keepdim=True) + 0.1).sqrt(),  # unbiased
        lambda x, w, b: x / (x.var(-1, False, keepdim=True) + 0.1).sqrt(),  # centred only below
        lambda x, w, b: x / (mean(x * x).sqrt() + 0.1),  # epsilon outside the root
        lambda x, w, b: x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt(),  # another axis
        lambda x, w, b: x * (x[:, :WIDTH].square().mean(-1)[:, None] + 0.1).rsqrt(),
        lambda x, w, b: x * (mean(x * x).detach() + 0.1).rsqrt(),
        lambda x, w, b: x * (mean(x * x) + w.abs()).rsqrt(),
        lambda x, w, b: x * (mean(x**4) + 0.1).rsqrt(),
        lambda x, w, b: x * (torch.var_mean(x * x, -1, False, True)[0] + 0.1).rsqrt(),
        lambda x, w, b: x.sin() * (mean(x * x) + 0.1).rsqrt(),
        lambda x, w, b: x * torch.add(mean(x * x), 0.1, alpha=2).rsqrt(),
        lambda x, w, b: (mean(x * x) + 0.1).sqrt() / (x * x + 1),
        lambda x, w, b: x * (2 / (mean(x * x) + 0.1).sqrt()),
        lambda x, w, b: x.half() * (mean(x * x) + 0.1).rsqrt(),
    ],
)
def test_what_only_looks_like_a_norm_is_left_alone(fn):
    assert "norm" not in check(fn, arguments(), eps=1e-6).applied


def test_a_statistic_with_another_reader_stays():
    def fn(x, w, b):
        rstd = (mean(x * x) + 0.1).rsqrt()
        unit = x * rstd
        return unit * w, rstd, unit.sin()

    assert check(fn, arguments()).applied == {"norm": 1}


def test_a_statistic_without_gradients_declines():
    def fn(x, w, b):
        with torch.no_grad():
            square = mean(x * x)
        return x * (square + 0.1).rsqrt()

    assert "switch of mode" in check(fn, arguments()).reasons("norm")


def test_an_input_written_on_the_way_declines():
    def fn(x, w, b):
        square = mean(x * x)
        x[0] += 1
        return x * (square + 0.1).rsqrt()

    assert "written on the way" in check(fn, [t.detach() for t in arguments()]).reasons("norm")


def test_an_epsilon_that_depends_on_data_is_left_alone():
    def fn(x, w, b):
        return x * (mean(x * x) + w.abs().max().item()).rsqrt()

    assert not check(fn, [t.detach() for t in arguments()]).applied


@pytest.mark.parametrize("written", ["the sum", "the input"])
def test_a_write_by_the_caller_to_what_backward_keeps_is_an_error(written):
    def fn(x, w, b):
        total = x + b if written == "the sum" else x
        return old_bert(total, w, w), total

    x, w, _ = arguments()
    out, total = compile_for_real(fn)(x * 1, w, x * 2)
    total.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_a_vector_along_another_axis_is_no_weight():
    def fn(x, w):
        return F.layer_norm(x, (WIDTH,)) * w[:, None] + w

    check(fn, (rand(WIDTH, WIDTH), rand(WIDTH)))


def blocks(x, w, v, scale, *, before):
    """Two of a transformer's, with the norm before or after each."""
    for matrix in (w, v):
        h = F.layer_norm(x, (WIDTH,), scale, scale) if before else x
        x = x + F.dropout(F.linear(h, matrix, scale), 0.1, training=False)
        x = x if before else F.layer_norm(x, (WIDTH,), scale, scale)
    return F.rms_norm(x, (WIDTH,), scale) if before else x


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.usefixtures("separate_layers")
def test_the_add_before_a_norm_is_taken_in_unforced(before, autocast):
    operands = rand(2, EDGES, WIDTH), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), rand(WIDTH)
    backend = check(
        lambda *tensors: blocks(*tensors, before=before),
        operands,
        {},
        context=lambda: torch.autocast(DEVICE, torch.half, autocast),
        eps=1e-3 if autocast else None,
    )
    assert backend.applied == {"norm": 2 + before}
    assert sum(argument(node, "addend") is not None for node in backend.calls("norm_forward")) == 2
    assert len(backend.calls("sum")) == 0  # the kernel also gives the linears' bias gradients


@pytest.mark.parametrize("width", [WIDTH, 20_000])
@pytest.mark.parametrize("shown", ["both", "sum", "norm"])
@pytest.mark.parametrize("frozen", [False, True])
def test_adds_on_both_sides(width, shown, frozen):
    def fn(a, b, e, w):
        total = a + b
        out = e + F.layer_norm(total, (width,), w)
        return {"both": (total, out), "sum": (total, out.detach()), "norm": (out,)}[shown]

    operands = rand(3, width, grad=not frozen), rand(3, width, dtype=torch.half, grad=not frozen)
    backend = check(fn, (*operands, rand(3, width), rand(width)))
    assert "took in the add before it and the residual" in str(backend.report)


def test_a_sum_that_is_needed_before_the_weight_exists_stays_outside():
    def fn(a, b):
        total = a + b
        return F.layer_norm(total, (WIDTH,), total.mean(0))

    assert "took in nothing else" in str(check(fn, (rand(EDGES, WIDTH), rand(EDGES, WIDTH))).report)


def test_a_sum_that_is_written_later_keeps_its_value():
    def fn(a, b):
        total = a + b
        out = F.layer_norm(total, (WIDTH,))
        total += out
        a.mul_(2)
        return total, out

    check(fn, (rand(EDGES, WIDTH, grad=False), rand(EDGES, WIDTH, grad=False)))
