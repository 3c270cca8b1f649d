"""Calls that take offsets or lengths reach the rules for gathers and scatters."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    EDGES,
    NODES,
    Traced,
    assert_same,
    check,
    compile_for_real,
    evaluate,
    index,
    rand,
)

from meshfuse.bench.networks import gino

WIDTH = 8
RULE = "sorted_segments"


def offsets(first=0, last=EDGES, dtype=torch.int64):
    """The second segment and the last have no rows."""
    inner = torch.randint(first + 1, last, (NODES - 3,)).sort().values.tolist()
    return torch.tensor([first, inner[0], *inner, last, last], dtype=dtype, device=DEVICE)


def matching(fn, arguments, **compiler):
    """As `check`, for results that hold NaN or infinity."""
    backend = Traced()
    ours = evaluate(fn, arguments, lambda fn: torch.compile(fn, backend=backend, **compiler))
    torch.testing.assert_close(ours, evaluate(fn, arguments), equal_nan=True)
    return backend


def has_atomics(backend):
    names = ("index_put", "index_add", "scatter_add", "scatter_reduce")
    return any(node.meta["val"].is_floating_point() for n in names for node in backend.calls(n))


@pytest.mark.parametrize(
    ("kind", "initial"),
    [("sum", None), ("sum", 2), ("mean", None), ("mean", 0), ("max", None), ("amin", -0.5)],
)
@pytest.mark.parametrize("form", ["offsets", "lengths", "unsafe lengths"])
def test_segment_reduce(form, kind, initial):
    """The rows outside the segments hold NaN, which must reach no result."""

    def fn(rows, bounds):
        named = {form.split()[-1]: bounds, "unsafe": "unsafe" in form}
        return torch.segment_reduce(rows * 2, kind, initial=initial, **named)

    first, last = 3 * (form == "offsets"), EDGES - 2 * (form != "lengths")
    rows, bounds = rand(EDGES, 2, 4, grad=False), offsets(first, last)
    rows[:first] = rows[last:] = torch.nan
    rows.requires_grad_(kind in ("sum", "mean"))
    backend = matching(fn, (rows, bounds if form == "offsets" else bounds.diff()))
    assert backend.applied[RULE] == backend.applied["messages"] == 1
    assert not has_atomics(backend)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_plain_sum_gets_no_atomics_where_they_would_be_faster(dynamic, monkeypatch):
    monkeypatch.setattr("meshfuse.passes.profit.MIN_BYTES_WITH_PLAN", 0)

    def fn(rows, weights, bounds):
        return [torch.segment_reduce(t, "sum", offsets=bounds) for t in (rows, weights)]

    arguments = rand(EDGES, 16), rand(EDGES), offsets(2, dtype=torch.int32)
    backend = check(fn, arguments, {}, dynamic=dynamic)
    assert backend.applied["segment_sum"] == 2
    assert len(backend.calls("segment_index")) == len(backend.calls("sort_index")) == 1
    assert not has_atomics(backend)


def test_repeats_by_offsets_that_start_anywhere():
    def fn(x, bounds):
        return x.repeat_interleave(bounds.diff(), 1, output_size=EDGES).sin()

    backend = check(fn, (rand(2, NODES, WIDTH), offsets() + 5))
    assert backend.applied == {RULE: 1, "segment_sum": 1}


def test_offsets_that_change_on_the_way():
    def fn(x, bounds, later):
        lengths = bounds[1:] - bounds[:-1]
        bounds.copy_(later)
        rows = x.repeat_interleave(lengths, 0, output_size=EDGES)
        first = torch.segment_reduce(rows, "sum", offsets=bounds)
        bounds.floor_divide_(2)
        return first, torch.segment_reduce(rows, "sum", offsets=bounds)

    backend = check(fn, (rand(NODES, WIDTH, grad=False), offsets(), offsets()))
    assert len(backend.calls("segment_index")) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_softmax_of_pytorch_geometric_by_offsets(dynamic):
    utils = pytest.importorskip("torch_geometric.utils")

    def fn(x, senders, ptr):
        rows = x[senders]
        return utils.segment(rows * utils.softmax(rows.sum(-1), ptr=ptr)[..., None], ptr)

    backend = check(fn, (rand(NODES, 2, 4), index(), offsets()), dynamic=dynamic, eps=1e-6)
    assert (backend.applied[RULE], backend.applied["messages"]) == (5, 1)
    assert len(backend.calls("segment_index")) == 1
    assert not has_atomics(backend)


def test_the_decoder_of_gino_through_inductor():
    model, arguments = gino.decoder(DEVICE, small=True)
    nodes, edges = len(arguments[1]), len(arguments[3])
    arguments = *arguments[:4], torch.arange(nodes + 1, device=DEVICE) * (edges // nodes)
    backend = check(model, arguments, eps=1e-6)
    assert {RULE, "split_linear", "affine", "messages"} <= backend.applied.keys()
    assert "projected 2 of 2" in str(backend.report)
    assert len(backend.calls("sort_index")) == 2
    torch.compiler.reset()
    assert_same(model, arguments, compile_for_real, eps=1e-6)


BAGS = {
    "mean": lambda x, i, at, w: F.embedding_bag(i, x, at[:-1]),
    "last offset": lambda x, i, at, w: F.embedding_bag(i, x, at, include_last_offset=True),
    "weights": lambda x, i, at, w: F.embedding_bag(i, x, at, mode="sum", per_sample_weights=w),
    "a matrix": lambda x, i, at, w: F.embedding_bag(
        i.view(-1, 5), x, mode="sum", per_sample_weights=w.view(-1, 5)
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BAGS)
def test_embedding_bag(name, dynamic):
    arguments = rand(17, WIDTH), index(17), offsets(), rand(EDGES)
    backend = check(BAGS[name], arguments, dynamic=dynamic)
    assert backend.applied[RULE] == backend.applied["messages"] == 1


def test_bags_of_all_rows_in_order_need_no_gather():
    def fn(x, at):
        return F.embedding_bag(torch.arange(len(x), device=DEVICE), x, at[:-1], mode="sum")

    assert len(check(fn, (rand(EDGES, WIDTH), offsets())).calls("sort_index")) == 1


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_module_in_half_precision(dtype):
    bags = torch.nn.EmbeddingBag(17, WIDTH, device=DEVICE, dtype=dtype)
    assert check(bags, (index(17).int(), offsets(dtype=torch.int32))).applied["messages"] == 1


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, i, at: torch.segment_reduce(x[i], "max", offsets=at, initial=0), "at ties"),
        (lambda x, i, at: torch.segment_reduce(x[i], "prod", offsets=at), "'prod'"),
        (lambda x, i, at: torch.segment_reduce(x[i], "mean", offsets=at, initial=1), "to a mean"),
        (lambda x, i, at: torch.segment_reduce(x[i, :2], "sum", offsets=at), "not repay|too small"),
        (lambda x, i, at: F.embedding_bag(i, x, at, mode="max"), "ties and NaN"),
        (lambda x, i, at: F.embedding_bag(i, x, at, padding_idx=1), "padding_idx"),
        (lambda x, i, at: F.embedding_bag(i, x, at, scale_grad_by_freq=True), "by frequency"),
    ],
)
def test_near_misses(fn, reason):
    backend = Traced({})
    torch.compile(fn, backend=backend)(rand(NODES, WIDTH), index(), offsets())
    assert RULE not in backend.applied
    assert any(words in backend.reasons(RULE) for words in reason.split("|"))


def test_a_plain_cpu_keeps_the_call(plain_cpu):
    arguments = rand(EDGES, WIDTH, device="cpu"), offsets().cpu()
    backend = check(lambda rows, at: torch.segment_reduce(rows, "sum", offsets=at), arguments)
    assert "no kernels for the cpu" in backend.reasons(RULE)


@pytest.mark.parametrize("lengths", [[3, 1, 0], [3, -1, 3], [3, 3, 3]], ids=str)
def test_bad_lengths_raise_as_in_eager(lengths):
    rows, lengths = rand(5, WIDTH), torch.tensor(lengths, device=DEVICE)
    calls = [lambda: torch.segment_reduce(rows, "sum", lengths=lengths)]
    if DEVICE == "cpu":  # on a GPU these fail an assertion, which ends the process
        entries, starts = index(5, 5), lengths.flip(0) * 3
        calls += [lambda: rows[:3].repeat_interleave(lengths, 0, output_size=5)]
        calls += [lambda: F.embedding_bag(entries, rows, starts)]
    for call in calls:
        with pytest.raises(RuntimeError, match="do not fit 5 rows"):
            torch.compile(call, backend=Traced())()
