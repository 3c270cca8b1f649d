"""Rows that are only summed are computed a range at a time."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    FORCE,
    Traced,
    assert_same,
    check,
    compile_for_real,
    index,
    rand,
    wide_on_edges,
)
from torch import nn

from meshfuse.diagnostics.measure import extra_bytes, relative_errors
from meshfuse.kernels.runtime.limits import runs_hopper_kernels
from meshfuse.ops.plan import index_plan
from meshfuse.ops.ranges import Program, sum_in_ranges
from meshfuse.passes import profit

NODES, EDGES, WIDTH = 21, 830, 32


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    """Of 128 rows in float32, and of 256 in half precision."""
    monkeypatch.setattr(profit, "RANGE_BYTES", 128 * WIDTH * 4)
    monkeypatch.setattr(profit, "RANGE_THIN_SHARE", 1 / 4)


@pytest.fixture(autouse=True)
def layers(request):
    """Each layer is a call of its own, but in the tests of dense layers."""
    if "dense" not in request.node.originalname:
        request.getfixturevalue("separate_layers")


def mlp(inputs, norm=nn.LayerNorm):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), norm(WIDTH))


def total(messages, receivers, x, reduce="sum"):
    zeros = messages.new_zeros(*x.shape[:-1], WIDTH)
    if reduce == "sum":
        return zeros.index_add(-2, receivers, messages)
    index = receivers[:, None].expand_as(messages)
    return zeros.scatter_reduce(0, index, messages, reduce, include_self=False)


class Decoder(nn.Module):
    """Embeds its edges, and sums what `ending` makes of their messages and their embedding."""

    def __init__(self, ending=lambda m, e: m, norm=nn.LayerNorm, reduce="sum"):
        super().__init__()
        self.embed, self.message = mlp(4), mlp(3 * WIDTH, norm)
        self.ending, self.reduce = ending, reduce

    def messages(self, x, features, senders, receivers):
        e = self.embed(features) if features.shape[-1] == 4 else features
        e = e.expand(*x.shape[:-2], *e.shape)
        ends = x[..., senders, :], x[..., receivers, :]
        return self.ending(self.message(torch.cat([e, *ends], -1)), e)

    def forward(self, x, features, senders, receivers):
        return total(self.messages(x, features, senders, receivers), receivers, x, self.reduce)


def inputs(receivers=None, nodes=NODES, features=4, dtype=torch.float32, batch=()):
    receivers = torch.randint(nodes, (EDGES,)) if receivers is None else receivers
    x, e = (
        rand(*shape, dtype=dtype, grad=False)
        for shape in ((*batch, nodes, WIDTH), (len(receivers), features))
    )
    return [x, e, torch.randint(nodes, receivers.shape).to(DEVICE), receivers.to(DEVICE)]


def in_ranges(model, arguments, context=torch.no_grad, **kwargs):
    backend = check(model.to(DEVICE, arguments[0].dtype), arguments, context=context, **kwargs)
    return backend if backend.calls("sum_in_ranges") else None


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_tensor_has_a_whole_row_for_each_edge(dtype):
    assert not wide_on_edges(in_ranges(Decoder(), inputs(dtype=dtype)), WIDTH, EDGES)


# Ranges end at multiples of 128 rows, and a segment of more than 64 is summed in partials.
DEGREES = {
    "a hub across all ranges": [0, 3, 690, 0, 7],
    "segments that end with a range": [64, 64, 0, 0, 128, 1, 127, 256, 0],
    "the longest overhang": [127, 64, 64, 64, 65, 63, 64, 190],
    "a gap of many nodes": [128, *[0] * 40, 1, *[0] * 30, 600, *[0] * 20],
}


@pytest.mark.parametrize("degrees", DEGREES.values(), ids=DEGREES)
def test_uneven_degrees_in_any_order(degrees, monkeypatch):
    monkeypatch.setattr("meshfuse.kernels.graph.ranges.MIN_PROGRAMS", 1)  # so that they take turns
    receivers = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    shuffled = receivers[torch.randperm(len(receivers))]
    assert in_ranges(Decoder(reduce="mean"), inputs(shuffled, len(degrees)))


ENDINGS = {
    "the sum of the new state": lambda: Decoder(lambda m, e: e + m),
    "an add before the norm": lambda: Decoder(
        lambda m, e: F.rms_norm(m + e, [WIDTH], eps=1e-5), nn.Identity
    ),
    "a last activation": lambda: Decoder(norm=lambda _: nn.SiLU()),
}


@pytest.mark.parametrize("make", ENDINGS.values(), ids=ENDINGS)
def test_other_endings(make):
    options = FORCE | {"meshfuse.disable": ["messages"]}
    assert not wide_on_edges(in_ranges(make(), inputs(), options=options), WIDTH, EDGES)


def test_a_batch_of_one_with_float32_sums():
    model = Decoder(lambda m, e: m.float())
    backend = in_ranges(model, inputs(dtype=torch.float16, batch=[1]))
    assert not wide_on_edges(backend, WIDTH, EDGES)


def test_wide_inputs_are_copied_only_where_they_are_huge(monkeypatch):
    assert not in_ranges(Decoder(), inputs(features=WIDTH))
    monkeypatch.setattr(profit, "RANGE_MIN_BYTES_WITH_COPY", 0)
    torch.compiler.reset()
    assert not wide_on_edges(in_ranges(Decoder(), inputs(features=WIDTH)), WIDTH, EDGES)


@pytest.mark.parametrize("features", [4, WIDTH], ids=["raw features", "an embedding"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_dense_layers(features, reduce, monkeypatch):
    monkeypatch.setattr(profit, "RANGE_MIN_BYTES_WITH_COPY", 0)
    receivers = (torch.rand(EDGES) ** 4 * NODES).long()
    arguments = inputs(receivers, features=features, dtype=torch.float16)
    backend = in_ranges(Decoder(reduce=reduce), arguments)
    assert not wide_on_edges(backend, WIDTH, EDGES)
    assert backend.applied["dense_layers"] or not runs_hopper_kernels(arguments[0].device)


def test_dense_layers_with_any_number_of_edges():
    model, backend = Decoder().to(DEVICE, torch.float16), Traced()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for edges in (2 * EDGES, 130):
        arguments = inputs(torch.randint(NODES, (edges,)), dtype=torch.float16)
        with torch.no_grad():
            assert relative_errors([compiled(*arguments)], [model(*arguments)])[0] < 1e-2
    assert len(backend.graphs) == len(backend.calls("sum_in_ranges")) == 1


def test_one_graph_serves_any_number_of_edges():
    model, backend = Decoder().to(DEVICE), Traced()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for edges in (EDGES, 130, 64):
        arguments = inputs(torch.randint(NODES, (edges,)))
        with torch.no_grad():
            torch.testing.assert_close(compiled(*arguments), model(*arguments), atol=1e-4, rtol=0)
    assert len(backend.graphs) == len(backend.calls("sum_in_ranges")) == 1


class Overwriting(Decoder):
    def forward(self, x, features, senders, receivers):
        messages = self.messages(x, features, senders, receivers)
        features.mul_(2)
        return total(messages, receivers, x.add_(1))


class BetweenEdges(Decoder):
    """The embedding is also a table, as in a line graph, and so has to exist whole."""

    def messages(self, x, features, senders, receivers):
        e = self.embed(features)
        return self.message(torch.cat([e, e[senders], x[receivers]], -1))


@pytest.mark.parametrize("model", [Overwriting, BetweenEdges])
def test_rows_that_others_read_or_write(model, monkeypatch):
    monkeypatch.setattr(profit, "RANGE_BYTES", 64 * WIDTH * 4)
    monkeypatch.setattr(profit, "RANGE_MIN_BYTES_WITH_COPY", 0)
    assert in_ranges(model(), inputs(torch.randint(NODES, (220,))))


def test_near_misses():
    class Updating(Decoder):
        def forward(self, x, features, senders, receivers):
            messages = self.messages(x, features, senders, receivers)
            return total(messages, receivers, x), messages

    assert not in_ranges(Updating(), inputs())
    assert not in_ranges(Decoder(), inputs(torch.randint(NODES, (100,))))  # too small
    assert not in_ranges(Decoder(), inputs(torch.randint(NODES, (450,))), torch.enable_grad)


def test_through_inductor():
    model, arguments = Decoder().to(DEVICE), inputs(torch.randint(NODES, (450,)))
    assert_same(model, arguments, compile_for_real, context=torch.no_grad)


@pytest.mark.gpu
def test_it_takes_less_than_one_edge_tensor_and_gives_the_same_bits_every_run(monkeypatch):
    monkeypatch.setattr(profit, "RANGE_BYTES", 1 << 20)
    receivers = (torch.rand(1 << 18) ** 4 * 5000).long()
    compiled, arguments = compile_for_real(Decoder().to(DEVICE)), inputs(receivers, 5000)
    with torch.no_grad():
        first = compiled(*arguments)
        assert torch.equal(first, compiled(*arguments))
        assert extra_bytes(lambda: compiled(*arguments), first.device) < len(receivers) * WIDTH * 4


def test_without_rows_the_sums_are_zero():
    """A graph meets this where the number of edges depends on data."""
    _, order, items = index_plan(index(count=0), NODES, [], [], False)
    text = Program([], [{"value": 0}], True, WIDTH, "float32", 128).text()
    sums = sum_in_ranges(order, items, NODES, text, [rand(0, WIDTH, grad=False)], [], [])
    assert torch.equal(sums, torch.zeros(NODES, WIDTH, device=DEVICE))
