from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, EDGES, NODES, WIDTH, Traced, check, index, rand

from meshfuse.graph.arguments import argument


def arguments(dtype=torch.float32, width=WIDTH, edges=EDGES):
    sizes = [(edges, width), (edges, width), (width,), (width,)]
    return *(rand(*size, dtype=dtype) for size in sizes), index(count=edges)


def total(m, i):
    return m.new_zeros(NODES, m.shape[1]).scatter_add(0, i[:, None].expand_as(m), m)


def norm(y, w=None, b=None):
    return F.layer_norm(y, y.shape[-1:], w, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 100, 520, 2048])
def test_the_message_never_reaches_memory(dtype, width):
    def fn(y, e, w, b, i):
        m = norm(y, w, b)
        return total(m, i), m + e

    backend = check(fn, arguments(dtype, width))
    assert backend.applied == {"norm": 1, "segment_sum": 1}
    assert "took in the residual and the sum" in str(backend.report)


@pytest.mark.parametrize(
    "normalise",
    [
        lambda y, w, b: norm(y, w),
        lambda y, w, b: norm(y, None, b),
        lambda y, w, b: norm(y),
        lambda y, w, b: torch.layer_norm(y, [WIDTH], w, b, 0.5),
        lambda y, w, b: F.rms_norm(y, (WIDTH,), w, 0.5),
        lambda y, w, b: F.rms_norm(y, (WIDTH,)),
    ],
)
def test_what_is_present_applies(normalise):
    assert check(lambda y, e, w, b, i: e + normalise(y, w, b), arguments()).applied == {"norm": 1}


@pytest.mark.parametrize("rows", [EDGES, 800])
def test_a_sum_of_two_dtypes_that_is_also_returned(rows):
    def fn(y, e, w, b):
        return (pre := y + e), norm(pre, w, b)

    y, e, w, b, _ = arguments(edges=rows)
    backend = check(fn, (y.detach().half().requires_grad_(), e, w, b))
    [call] = backend.calls("norm_backward")
    assert {argument(call, "of_x"), argument(call, "copy")} == {torch.half, torch.float32}


def test_a_message_with_another_reader_is_written_out():
    def fn(y, e, w, b, i):
        m = norm(y, w, b)
        return e + m, total(m, i), m.sin()

    assert "took in the sum" in str(check(fn, arguments()).report)


def test_only_the_sum_is_written_if_only_it_is_read():
    backend = check(lambda y, e, w, b, i: total(norm(y, w, b), i), arguments())
    assert backend.calls("norm_forward")[0].meta["val"][0] is None


def test_a_residual_that_needs_the_sum_stays_outside():
    def fn(y, e, w, b, i):
        m = norm(y, w, b)
        return m + total(m, i)[i]

    assert "took in the sum" in str(check(fn, arguments()).report)


def test_a_residual_that_is_the_sum_stays_outside():
    def fn(y, i):
        m = norm(y)
        return m + total(m, i)

    backend = check(fn, (rand(NODES, WIDTH), index(count=NODES)), dynamic=True)
    assert "took in the sum" in str(backend.report)


def test_a_residual_written_after_the_norm_is_read_late():
    def fn(y, e, w, b, i):
        e = e * 2
        m = norm(y, w, b)
        sums = total(m, i)
        e[0] = 7.0
        return sums, e + m

    assert "took in the sum" in str(check(fn, arguments()).report)


def test_a_message_written_before_the_sum_is_summed_as_written():
    def fn(y, e, w, b, i):
        m = norm(y, w, b)
        m[:, :3] = 0
        return total(m, i)

    assert "summed sorted segments" in str(check(fn, arguments()).report)


def test_a_frozen_message_gives_a_sum_without_a_gradient():
    def fn(y, e, w, b, i):
        m = norm(y.detach())
        return e + m, total(m, i)

    check(fn, arguments())


def test_gradients_with_zero_strides_and_a_transposed_input():
    def fn(y, e, w, b, i):
        m = norm(y.T, w, b)
        return (m + e).sum() + total(m, i).sum()

    _, *rest = arguments()
    assert check(fn, (rand(WIDTH, EDGES), *rest)).applied["norm"] == 1


def test_large_means_and_constant_rows():
    y = torch.tensor([[40000.0, 40001, 40002, 40003], [5, 5, 5, 5]]).to(rand(1).device)
    bias = rand(4, grad=False)
    backend = Traced()
    out = torch.compile(norm, backend=backend)(y, None, bias) - bias
    assert backend.applied == {"norm": 1}
    expected = y.new_tensor([[-1.3416, -0.4472, 0.4472, 1.3416], [0, 0, 0, 0]])
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "shape", "reason"),
    [
        (lambda y: norm(y.sin()), (EDGES, WIDTH), "Inductor can fuse it with its neighbours"),
        (lambda y: norm(y).sin(), (EDGES, WIDTH), "Inductor can fuse it with its neighbours"),
        (lambda y: norm(y + F.dropout(y, 1.0)), (EDGES, WIDTH), "Inductor can fuse it"),
    ],
)
def test_near_misses(fn, shape, reason, monkeypatch):
    monkeypatch.setattr("meshfuse.passes.profit.MIN_BYTES", 0)
    assert reason in check(fn, (rand(*shape),), {}).reasons("norm")


def test_a_transposed_residual_keeps_its_strides():
    backend = check(lambda y, e: e.T + norm(y), (rand(EDGES, WIDTH), rand(WIDTH, EDGES)))
    assert "took in nothing else" in str(backend.report)


@pytest.mark.parametrize("of_sum", [False, True])
def test_a_cast_to_float32_before_the_sum_is_taken_in(of_sum):
    def fn(y, e, w, b, i):
        m = norm(y, w, b)
        out = e + m
        return out, total((out if of_sum else m).float(), i)

    wide = lambda y, e, w, b, i: [t.to(y.dtype) for t in fn(y, e, w, b, i)]  # noqa: E731
    assert "took in the residual and the sum" in str(check(wide, arguments(torch.half)).report)


def test_a_cast_that_is_written_or_detached_stays_before_the_sum():
    def fn(y, e, w, b, i):
        written, m = norm(y, w, b).float(), norm(e, w, b)
        written[:, 0] = 3
        with torch.no_grad():
            frozen = m.float()
        return (total(written, i) + total(frozen, i)).to(y.dtype), m

    assert "took in the sum" not in str(check(fn, arguments(torch.half)).report)


def test_a_norm_between_two_products_is_taken(monkeypatch):
    monkeypatch.setattr("meshfuse.passes.profit.MIN_BYTES", 0)
    operands = rand(EDGES, WIDTH), rand(WIDTH, WIDTH)
    assert check(lambda y, w: norm(y @ w) @ w, operands, {}).applied == {"norm": 1}
    assert not check(lambda y, w: norm(y @ w).sin() @ w, operands, {}).applied


def conditioned(x, scale, offset):
    return norm(x) * (1 + scale) + offset


@pytest.mark.parametrize(
    ("scale", "offset"),
    [((2, 3, 1), (2, 3, 1)), ((2, 1, 1), (2, 1, 1)), ((3, 1), ()), ((), (2, 1, 1))],
)
def test_each_member_has_a_scale_and_an_offset_of_its_own(scale, offset):
    def fn(x, w, b, e, scale, offset):
        return e + conditioned(F.linear(x, w, b), scale, offset)

    x, e = rand(2, 3, 21, WIDTH), rand(2, 3, 21, WIDTH)
    linear = rand(WIDTH, WIDTH), rand(WIDTH)
    backend = check(fn, [x, *linear, e, rand(*scale, WIDTH), rand(*offset, WIDTH)])
    [forward], [backward] = backend.calls("norm_forward"), backend.calls("norm_backward")
    assert argument(forward, "members") > 1
    assert argument(forward, "residual") is not None
    assert argument(backward, "x_sum") is not None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sum_of_each_three_rows_is_taken_in(dtype, dynamic):
    def fn(x, scale, offset):
        wide = torch.promote_types(x.dtype, torch.float32)
        rows = conditioned(x, scale, offset).reshape(2, -1, 3, WIDTH)
        return rows.sum(dim=2, dtype=wide).to(x.dtype)

    given = [rand(2, rows, WIDTH, dtype=dtype) for rows in (21, 1, 1)]
    [forward] = check(fn, given, dynamic=dynamic).calls("norm_forward")
    assert (argument(forward, "out"), argument(forward, "sums")) == (None, dtype)


def test_a_scale_for_each_row_is_left_to_inductor():
    backend = check(conditioned, [rand(2, 21, WIDTH) for _ in range(3)])
    assert argument(backend.calls("norm_forward")[0], "weight") is None


def test_the_add_before_is_taken_in_though_the_scale_is_computed_after_the_norm():
    def fn(x, y, noise, w):
        normalised = norm(total := x + y)
        return total, normalised * (1 + F.linear(noise, w))

    given = [rand(2, 21, WIDTH), rand(2, 21, WIDTH), rand(2, 1, 4), rand(WIDTH, 4)]
    [forward] = check(fn, given).calls("norm_forward")
    assert argument(forward, "addend") is not None
    assert argument(forward, "members") == 2


def by_row(x, condition, w, v, b):
    return conditioned(x, F.linear(condition, w, b), condition @ v.T)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_thin_condition_for_each_row_is_computed_where_it_is_read(autocast):
    given = [rand(2, 21, WIDTH), rand(2, 21, 4), rand(WIDTH, 4), rand(WIDTH, 4), rand(WIDTH)]
    context = partial(torch.autocast, DEVICE, torch.half, autocast)
    backend = check(by_row, given, {}, context=context, eps=1e-3 if autocast else None)
    assert backend.applied == {"norm": 2}
    forward = backend.graphs[0].graph
    assert not [
        call for call in backend.calls("mm") + backend.calls("addmm") if call.graph is forward
    ]
    values = [node.meta["val"] for node in forward.output_node().all_input_nodes]
    assert sum(value.shape == given[0].shape for value in values) == 2  # the result, and x


def test_a_wide_condition_is_left_to_a_matmul():
    given = [rand(21, WIDTH), rand(21, 16), rand(WIDTH, 16), rand(WIDTH, 16), rand(WIDTH)]
    assert "condition of 16 numbers" in check(by_row, given, {}).reasons("norm")
