import pytest
import torch
from support import DEVICE, DTYPES, EDGES, NODES, WIDTH, Traced, assert_same, check, index, rand

import meshfuse


def spread(i, m):
    return i[:, None].expand_as(m)


def arguments(dtype=torch.float32):
    return rand(EDGES, WIDTH, dtype=dtype), index(), rand(NODES, WIDTH, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda m, i, x: torch.zeros_like(x).index_add_(0, i, m),
        lambda m, i, x: x.index_add(0, i, m),
        lambda m, i, x: (x * 2).scatter_add_(dim=0, index=spread(i, m), src=m),
        lambda m, i, x: torch.zeros_like(x).index_reduce(0, i, m, "mean", include_self=False),
        lambda m, i, x: torch.zeros_like(x).index_put_((i - NODES,), m, True),
        lambda m, i, x: x[i] * m,
    ],
    ids=["zeros", "base", "base in place", "mean", "negative", "gather"],
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_no_atomics_are_left(fn, dtype):
    backend = check(fn, arguments(dtype))
    assert backend.applied == {"segment_sum": 1}
    assert len(backend.calls("sum_segments")) == 1
    assert not backend.calls("index_put")


@pytest.mark.parametrize("batch", [(), (3,), (2, 2)], ids=str)
def test_heads_and_the_members_of_a_batch_share_one_plan(batch):
    """Half the edges meet at one node, whose sum is made in parts."""

    def fn(m, i, x):
        dim, zeros = len(batch), torch.zeros_like(x)
        return zeros.index_reduce(dim, i, m, "mean", include_self=False), x.index_select(dim, i)

    m, x = (rand(*batch, rows, 3, 8) for rows in (150, NODES))
    backend = check(fn, (m, index(2 * NODES, 150).clamp(max=NODES - 1), x))
    assert backend.applied == {"segment_sum": 2}
    assert [call.meta["val"][0].shape for call in backend.calls("sort_index")] == [(150,)]


def test_axes_that_vary_are_not_compiled_into_the_row():
    def fn(m, i, x):
        return x.index_add(1, i, m), x[:, i]

    compiled = torch.compile(fn, backend=(backend := Traced()), dynamic=True)
    for batch, inner in [(2, 3), (4, 5)]:
        m, x = (rand(batch, rows, inner, 8) for rows in (EDGES, NODES))
        assert_same(fn, (m, index(), x), lambda _: compiled)
    assert backend.applied == {"segment_sum": 2}


def _add_to_argument(m, i, x):
    x.index_add_(0, i, m)
    return x * 2


def _edit_the_repeated_index(m, i, x):
    repeated = i[:, None].repeat(1, WIDTH)
    repeated[:, 0] = 0
    return torch.zeros_like(x).scatter_add(0, repeated, m)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda m, i, x: x.scatter_reduce(0, spread(i, m), m, "amax"), "not known to be constant"),
        (lambda m, i, x: x.scatter_reduce(0, spread(i, m), m, "prod"), "reduces by 'prod'"),
        (lambda m, i, x: x.scatter_reduce(0, spread(i, m), m, "mean"), "include_self=True"),
        (
            lambda m, i, x: x.scatter_reduce(0, spread(i, m), m, "sum", include_self=False),
            "not known to be zero",
        ),
        (lambda m, i, x: x.index_add(0, i, m, alpha=2), "scales"),
        (lambda m, i, x: x.scatter_add(0, i[:, None], m), "whole rows"),
        (lambda m, i, x: x.scatter_add(0, (m > 0).long(), m), "not visibly one vector"),
        (lambda m, i, x: x.scatter_add(0, i[:WIDTH].expand_as(m), m), "not visibly one vector"),
        (lambda m, i, x: x.T.contiguous().index_add(1, i, m.T), "last axis"),
        (_edit_the_repeated_index, "not visibly one vector"),
        (_add_to_argument, "other code can see"),
    ],
)
def test_near_misses(fn, reason):
    backend = check(fn, [tensor.detach() for tensor in arguments()])
    assert "segment_sum" not in backend.applied
    assert reason in backend.reasons("segment_sum")


def test_float32_sums_of_pointwise_work_are_left_to_atomics_unless_determinism_is_on(monkeypatch):
    monkeypatch.setattr("meshfuse.passes.profit.MIN_BYTES_FOR_PLAN_ALONE", 0)

    def fn(m, i, x):
        return torch.zeros_like(x).index_add(0, i, m.sin())

    options = {"meshfuse.disable": ["messages"]}
    assert "atomics are faster" in check(fn, arguments(), options).reasons("segment_sum")
    torch.use_deterministic_algorithms(True)
    try:
        assert meshfuse.explain(fn, arguments(), options=options).applied == {"segment_sum": 1}
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_square_index_repeated_the_other_way():
    def fn(m, i):
        return torch.zeros_like(m).scatter_add(0, i.expand_as(m), m)

    assert not check(fn, (rand(WIDTH, WIDTH), index(WIDTH, WIDTH))).applied


def test_zeros_that_were_written_are_a_base():
    def fn(m, i, x):
        start = torch.zeros_like(x)
        start[0] = 3.0
        return start.index_add(0, i, m)

    assert check(fn, arguments()).applied == {"segment_sum": 1}


def test_an_index_changed_inside_the_graph_gets_a_new_plan():
    def fn(m, i, x):
        first = torch.zeros_like(x).index_add(0, i, m)
        i.copy_(i.flip(0))
        return first, torch.zeros_like(x).index_add(0, i, m)

    backend = check(fn, [tensor.detach() for tensor in arguments()])
    assert len(backend.calls("sort_index")) == 2


def test_a_number_of_segments_that_depends_on_the_data():
    def fn(m, i, x):
        return m.new_zeros(i.max().item() + 1, WIDTH).index_add(0, i, m)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert check(fn, arguments()).applied == {"segment_sum": 1}


@pytest.mark.parametrize("width", [None, 1, WIDTH])
@pytest.mark.parametrize("options", [{}, {"meshfuse.force": True}], ids=["default", "forced"])
def test_a_thousand_bfloat16_ones_make_a_thousand(width, options):
    ones = torch.ones(1000, *([width] if width else []), dtype=torch.bfloat16, device=DEVICE)

    def fn(ones, i):
        return ones.new_zeros(2, *ones.shape[1:]).index_add_(0, i, ones)

    sums = torch.compile(fn, backend=Traced(options))(ones, index(1, 1000))
    assert (sums[0] == 1000).all()
    assert (sums[1] == 0).all()
