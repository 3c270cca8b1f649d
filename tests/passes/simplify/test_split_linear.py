import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    EDGES,
    FORCE,
    NODES,
    WIDTH,
    Traced,
    check,
    compile_for_real,
    graph,
    index,
    rand,
    weight,
)

ALONE = {"meshfuse.force": True, "meshfuse.disable": ["affine", "segment_sum"]}
PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "matmul": lambda x, w, b: x @ w.T + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_run_on_the_nodes(product):
    def fn(x, e, senders, receivers, w, b):
        return PRODUCTS[product](torch.cat([x[senders], e, e[:, :5], x[receivers]], 1), w, b)

    backend = check(fn, (*graph(), weight(24, 3 * WIDTH + 5), rand(24)), ALONE)
    assert backend.applied["split_linear"] == 1
    products = backend.calls("mm") + backend.calls("addmm")
    assert not any(3 * WIDTH + 5 in node.meta["val"].shape for node in products)


@pytest.mark.parametrize("join", [torch.hstack, torch.column_stack])
def test_other_spellings_of_the_concatenation(join):
    def fn(x, e, senders, receivers, w):
        return F.linear(join([e, x[senders], x[receivers]]), w)

    def batched(x, e, senders, receivers, w):
        return F.linear(join([e[None], x[None][:, senders]]), w)  # joins the rows

    assert check(fn, (*graph(), weight(8, 3 * WIDTH))).applied["split_linear"] == 1
    declined = check(batched, (*graph(), weight(8, WIDTH))).reasons("split_linear")
    assert "not along the features" in declined


def test_the_concatenation_and_the_gather_may_have_other_readers():
    def fn(x, e, senders, receivers, w):
        rows = x[senders]
        joined = torch.cat([e, rows], -1)
        return F.linear(joined, w), joined, rows * 2

    assert check(fn, (*graph(), weight(8, 2 * WIDTH)), ALONE).applied == {"split_linear": 1}


def test_an_input_may_be_overwritten_afterwards():
    """Eager keeps the concatenation for backward, so the program is free to write to its pieces."""

    def fn(x, e, senders, receivers, w):
        x, e = x * 2, e * 2
        e += F.linear(torch.cat([e, x[senders]], -1), w).relu()
        x += 1
        return x, e

    assert check(fn, (*graph(), weight(WIDTH, 2 * WIDTH))).applied["split_linear"] == 1


@pytest.mark.parametrize("victim", ["table", "index", "rows", "dense", "joined"])
def test_a_write_on_the_way_declines(victim):
    def fn(x, e, senders, receivers, w):
        x, e, senders = x * 2, e * 2, senders.clone()
        rows = x[senders]
        joined = torch.cat([e, rows], -1)
        tensors = {"table": x, "index": senders, "rows": rows, "dense": e, "joined": joined}
        tensors[victim][:3] = 0
        return F.linear(joined, w)

    backend = check(fn, (*graph(grad=False), weight(8, 2 * WIDTH)), ALONE)
    assert "may be written on the way" in backend.reasons("split_linear")


def test_a_gather_under_no_grad_declines():
    def fn(x, e, senders, receivers, w):
        with torch.no_grad():
            rows = x[senders]
        return F.linear(torch.cat([e, rows], -1), w)

    assert "switch of mode" in check(fn, (*graph(), weight(8, 2 * WIDTH))).reasons("split_linear")


def test_a_concatenation_of_rows_declines():
    def fn(x, e, senders, receivers, w):
        return F.linear(torch.cat([e, x[senders]]), w)

    backend = check(fn, (*graph(), weight(8, WIDTH)))
    assert "not along the features" in backend.reasons("split_linear")


@pytest.mark.parametrize(("nodes", "width"), [(EDGES + 1, WIDTH), (NODES, 3)])
def test_a_long_or_thin_table_does_not_pay(nodes, width):
    arguments = rand(nodes, width), index(nodes), weight(WIDTH, width)
    backend = check(lambda x, i, w: F.linear(x[i], w), arguments, {})
    assert "too thin, or has no fewer rows" in backend.reasons("split_linear")


def test_on_a_cpu_only_the_tables_that_pay_are_projected(plain_cpu):
    def fn(x, position, i, w):
        return F.linear(torch.cat([x[i], position[i]], -1), w)

    def arguments(edges):
        features = (rand(50, width, device="cpu") for width in (64, 3))
        return *features, index(50, edges, device="cpu"), weight(64, 67, device="cpu")

    assert "projected 1 of 2" in str(check(fn, arguments(2000), {}).report)
    assert "save too little" in check(fn, arguments(100), {}).reasons("split_linear")


@pytest.mark.parametrize("options", [ALONE, {"meshfuse.force": True}], ids=["alone", "fused"])
def test_nan_in_a_row_that_nothing_gathers_reaches_no_gradient(options):
    x, e, senders, _ = graph(grad=False)
    x[0], x[1] = torch.nan, torch.inf
    w = weight(8, 2 * WIDTH)

    def fn(w):
        return F.silu(F.linear(torch.cat([e, x[senders.clamp(min=2)]], -1), w)).sum()

    compiled = torch.compile(fn, backend=(backend := Traced(options)))
    torch.testing.assert_close(
        *(torch.autograd.grad(f(w), w) for f in (compiled, fn)), rtol=1e-4, atol=1e-4
    )
    assert backend.applied["split_linear"] == 1


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("has_plan", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_nan_in_one_column_of_a_table_reaches_what_it_reaches_in_eager(
    is_gathered, has_plan, dtype
):
    """Only some tiles of the weight's gradient hold NaN, and they sum more than one step."""
    x, e = rand(2, 150, 40, dtype=dtype, grad=False), rand(2, 400, 8, dtype=dtype, grad=False)
    senders = torch.randint(1, 150, (400,), device=DEVICE)
    senders[:100] = 77  # a long segment, whose own work item is empty
    x[1, senders[0] if is_gathered else 0, 37] = torch.nan
    w, grad = weight(36, 48, dtype=dtype), rand(2, 400, 36, dtype=dtype, grad=False)

    def fn(w):
        return F.linear(torch.cat([e, x[:, senders]], -1), w)

    compiled = torch.compile(fn, backend=(backend := Traced(FORCE if has_plan else ALONE)))
    ours, eager = (torch.autograd.grad(f(w), w, grad)[0] for f in (compiled, fn))
    assert eager.isnan().any() == is_gathered
    torch.testing.assert_close(ours, eager, rtol=1e-2, atol=0.1, equal_nan=True)
    [call] = backend.calls("without_ungathered")
    assert (call.args[3].meta["val"].dtype != torch.bool) == has_plan


def test_negative_indices_wrap_and_dtypes_promote():
    def fn(x, e, i, w):
        return F.linear(torch.cat([e, x[i]], -1), w).relu()

    i = torch.tensor([-1, 0, -NODES, 3] * 10, device=DEVICE)
    arguments = rand(NODES, WIDTH, dtype=torch.float16), rand(EDGES, 8), i, weight(8, WIDTH + 8)
    assert check(fn, arguments).applied == {"split_linear": 1, "affine": 1}


@pytest.mark.parametrize("options", [ALONE, FORCE], ids=["alone", "fused"])
def test_a_step_of_the_weight_before_backward_is_an_error_as_in_eager(options):
    layer = torch.nn.Linear(2 * WIDTH, WIDTH, device=DEVICE)

    def fn(x, e, senders, _):
        return layer(torch.cat([e, x[senders]], -1)).sin()

    result = compile_for_real(fn, options=options)(*graph())
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def differences(dtype, width=64, nodes=400):
    """A smooth field with one channel near 54,000, and a layer that subtracts neighbours."""
    x = torch.sin(torch.arange(nodes)[:, None] * 0.02 * torch.randn(width) + 6 * torch.rand(width))
    x[:, 0] = 54_000 + 1000 * x[:, 0]
    senders, half = index(nodes - 1, 3 * nodes), weight(width, width, grad=False)
    half[0, 0] = 1.5
    x, w = (t.to(DEVICE, dtype) for t in (x, torch.cat([half, -half], 1)))
    return x, senders, senders + 1, w


CANCELLING = {
    "two tables": lambda x, s, r, w: F.linear(torch.cat([x[s], x[r]], -1), w),
    "a dense term": lambda x, s, r, w: F.linear(torch.cat([x[s], x[r] * 1], -1), w),
    "a second layer": lambda x, s, r, w: F.linear(torch.cat([x[s] * 1, x[r]], -1), w).relu() @ w,
}


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("options", [ALONE, FORCE], ids=["alone", "fused"])
@pytest.mark.parametrize("name", CANCELLING)
def test_terms_that_cancel_are_not_rounded(name, options, dtype):
    assert check(CANCELLING[name], differences(dtype), options).applied["split_linear"] == 1


def test_terms_that_cancel_in_a_layer_too_deep_for_the_kernel():
    arguments = differences(torch.float16, width=1032, nodes=20)
    assert check(CANCELLING["a dense term"], arguments).applied["affine"] == 1


@pytest.mark.parametrize("options", [ALONE, FORCE], ids=["alone", "fused"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_in_a_gathered_row_reaches_the_same_gradients(options, value):
    x, _, senders, receivers = graph(grad=False)
    x, w = torch.stack([x, x]), weight(8, 2 * WIDTH)
    x[1, 0, 3], senders[0], receivers = value, -NODES, receivers.clamp(min=1)

    def fn(w):
        return F.linear(torch.cat([x[:, senders], x[:, receivers]], -1), w).tanh().nansum()

    compiled = torch.compile(fn, backend=Traced(options))
    [ours], [eager] = (torch.autograd.grad(f(w), w) for f in (compiled, fn))
    assert not eager.isfinite().all()
    assert torch.equal(ours.isfinite(), eager.isfinite())


def test_a_few_rows_of_a_large_table_get_a_graph_of_their_own(plain_cpu):
    def fn(x, i, w):
        return F.linear(x[i], w)

    compiled = torch.compile(fn, backend=(backend := Traced({})), dynamic=True)
    for nodes, edges, graphs in [(300, 2000, 1), (30, 170, 1), (3000, 2900, 1), (3000, 50, 2)]:
        compiled(rand(nodes, 64, device="cpu"), index(nodes, edges, device="cpu"), torch.eye(64))
        assert len(backend.rewritten) == graphs
    assert backend.applied == {"split_linear": 1}


@pytest.mark.parametrize(("wraps", "projected"), [(False, 5), (True, 12)])
def test_only_the_rows_that_the_sum_has_segments_for_are_projected(wraps, projected):
    def fn(x, receivers, w):
        messages, zeros = F.linear(x[receivers], w).sin(), x.new_zeros(5, 32)
        if wraps:
            return zeros.index_put((receivers,), messages, accumulate=True)
        return zeros.index_add(0, receivers, messages)

    backend = check(fn, [rand(12, 32), index(5) - 2 * wraps, weight(32, 32)])
    assert backend.calls("mm")[0].meta["val"].shape[0] == projected
    assert len(backend.calls("sort_index")) == 1 + wraps
