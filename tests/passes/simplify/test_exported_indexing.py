"""Indexing as exporters spell it: `prefilled_scatter`, views of an index, and wrapped indices."""

import pytest
import torch
from support import EDGES, NODES, check, index, rand

LOWEST = torch.finfo(torch.float32).min
ALONE = {"meshfuse.disable": ["messages", "segment_sum"]}


def prefilled(fill, first="amin", second="amax"):
    def fn(m, i):
        at = i[:, None].expand_as(m)
        start = m.new_zeros(NODES + 1, 4).scatter_reduce(0, at, fill(m), first)
        return start.scatter_reduce(0, at, m, second)

    return fn


@pytest.mark.parametrize(
    "fn",
    [
        prefilled(lambda m: torch.full_like(m, LOWEST)),
        prefilled(lambda m: torch.full_like(m, -LOWEST), "amax", "amin"),
        prefilled(lambda m: torch.full_like(m, 0.5), "amax"),
        prefilled(lambda m: torch.full_like(m, 0.5)),
        prefilled(lambda m: m.min().expand_as(m), "amax"),
    ],
)
def test_a_prefilled_scatter_is_one_scatter(fn):
    backend = check(fn, [rand(EDGES, 4, grad=False) - 1, index()], ALONE)
    assert backend.applied == {"prefilled_scatter": 1}
    assert backend.rewritten[0].code.count(".scatter_reduce(") == 1


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    fn = prefilled(lambda m: torch.full_like(m, LOWEST))
    backend = check(fn, [-rand(EDGES, 4).relu(), index()], ALONE)
    assert "ties with the fill" in backend.reasons("prefilled_scatter")


def test_a_first_scatter_of_other_rows_is_no_fill():
    assert not check(prefilled(torch.cos), [rand(EDGES, 4), index()], ALONE).applied


@pytest.mark.parametrize(
    ("again", "lowest", "plans"),
    [
        (lambda i: i.unsqueeze(1).expand(-1, 3)[:, 1], 0, 1),
        (lambda i: i[:1].expand(EDGES), 0, 2),
        (lambda i: torch.where(i < 0, i + NODES, i), -5, 1),
        (lambda i: torch.where(i < 0, i + 6, i), -5, 2),
    ],
)
def test_an_index_is_known_again(again, lowest, plans):
    def fn(x, i):
        return torch.zeros_like(x).index_add(0, again(i), x[i].sin())

    assert len(check(fn, [rand(NODES, 16), index() + lowest]).calls("sort_index")) == plans


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, i, m: x.index_add(0, i, m),
        lambda x, i, m: x.scatter_add(0, i[:, None].expand_as(m), m),
    ],
)
def test_a_wrapped_index_is_checked_on_a_plain_cpu(scatter, plain_cpu):
    def fn(x, i, m):
        return scatter(x, torch.where(i < 0, i + NODES, i), m)

    x, m = (rand(rows, 4, device="cpu") for rows in (NODES, EDGES))
    backend = check(fn, [x, index(device="cpu") - 5, m])
    assert backend.calls("checked_index")


def test_two_inputs_that_share_memory_in_one_call_stay_two():
    def fn(x, i, j):
        return x[i[:, None][:, 0]] - x[j[:, None][:, 0]]

    x, i, j = rand(NODES, 4, grad=False), index(), index()
    backend = check(fn, [x, i, j], ALONE)
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=backend)
    assert not compiled(x, i, i.view(-1)).any()
    torch.testing.assert_close(compiled(x, i, j), fn(x, i, j))
