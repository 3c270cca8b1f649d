"""`split_linear` through slices, towers and differences."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    EDGES,
    FORCE,
    NODES,
    assert_same,
    check,
    compile_for_real,
    index,
    rand,
    weight,
    wide_on_edges,
)

WIDTH = 16
ALONE = FORCE | {"meshfuse.disable": ["messages", "affine", "segment_sum"]}


def edges():
    return torch.stack([index(), index()])


def total(rows, receivers):
    return rows.new_zeros(NODES, *rows.shape[1:]).index_add(0, receivers, rows)


ENDS = {
    "chunk": lambda x, at: x[at.flatten()].chunk(2),
    "split": lambda x, at: x.index_select(0, at.view(-1)).split(at.shape[1]),
    "unbind": lambda x, at: x[at].unbind(),
    "items": lambda x, at: (lambda both: (both[0], both[1, :, :]))(x[at]),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in ENDS), ("chunk", True)])
def test_both_ends_in_one_gather(name, dynamic):
    def fn(x, at, w):
        return total(F.linear(torch.cat(ENDS[name](x, at), -1), w).relu(), at[1])

    backend = check(fn, (rand(NODES, WIDTH), edges(), weight(WIDTH, 2 * WIDTH)), dynamic=dynamic)
    assert backend.applied["split_linear"] == backend.applied["messages"] == 1
    assert len(backend.calls("sort_index")) == 2


def test_both_ends_after_a_batch_axis_and_along_the_last_axis_of_the_index():
    def fn(x, at, w):
        return F.linear(torch.cat(x[:, at].unbind(-2), -1), w)

    arguments = rand(3, NODES, WIDTH), edges().T.contiguous() - 2, weight(8, 2 * WIDTH)
    assert "projected 2 of 2" in str(check(fn, arguments, ALONE).report)


GATES = {
    "of the result": lambda z, w, b: F.linear(torch.cat(z, -1), w, b).chunk(2, -1),
    "by slices": lambda z, w, b: (lambda y: (y[:, WIDTH:], y[:, :WIDTH]))(torch.cat(z, 1) @ w.T),
    "of the weight's rows": lambda z, w, b: [F.linear(torch.cat(z, -1), v) for v in w.chunk(2)],
    "of its columns": lambda z, w, b: [
        sum(map(F.linear, z, v.split([WIDTH, WIDTH, z[2].shape[1]], 1))) for v in w.chunk(2)
    ],
}


def gated(name, depth):
    def fn(x, e, at, w, b):
        gate, core = GATES[name]([x[at[0]], x[at[1]], e], w, b)
        return total(gate.sigmoid() * F.softplus(core), at[1])

    linear = weight(2 * WIDTH, 2 * WIDTH + depth), rand(2 * WIDTH)
    return check(fn, (rand(NODES, WIDTH), rand(EDGES, depth), edges(), *linear), eps=1e-6)


@pytest.mark.parametrize("name", GATES)
def test_a_gated_layer_leaves_no_row_on_the_edges(name):
    assert not wide_on_edges(gated(name, depth=2), WIDTH)


def test_a_cut_under_no_grad_passes_no_gradient():
    def fn(x, at, w):
        y = F.linear(x[at], w)
        with torch.no_grad():
            gate = y[:, :WIDTH]
        return gate.sigmoid() * y[:, WIDTH:]

    backend = check(fn, (rand(NODES, WIDTH), index(), weight(2 * WIDTH, WIDTH)), ALONE)
    assert backend.rewritten[0].code.count("meshfuse.sum_terms") == 1


def test_a_linear_with_a_wide_input_on_the_edges_is_not_cut():
    assert gated("of the result", depth=24).applied["affine"] == 1


@pytest.mark.parametrize(("divides", "depth"), [(False, 2), (True, None)])
def test_the_towers_of_pna(divides, depth):
    nn = pytest.importorskip("torch_geometric.nn")
    kinds = ["mean", "max"], ["identity"], torch.tensor([0, 2, 3])
    layer = nn.PNAConv(64, 16, *kinds, edge_dim=depth, towers=2, divide_input=divides).to(DEVICE)
    features = [rand(EDGES, depth, grad=False)] if depth else []
    options = FORCE | {"meshfuse.disable": ["affine"]}
    backend = check(layer, (rand(NODES, 64), edges(), *features), options, eps=1e-5)
    assert "joined 2 split linears" in str(backend.report)
    assert not wide_on_edges(backend, WIDTH)


def test_towers_with_inputs_of_their_own_stay_apart():
    def fn(x, e, at, w):
        h = torch.cat([x[at], e], -1)
        return torch.stack([F.linear(h[:, k], w[k]) for k in range(2)], 1)

    arguments = rand(NODES, 2, WIDTH), rand(EDGES, 2, 4), index(), rand(2, 8, WIDTH + 4)
    assert check(fn, arguments, ALONE).applied["split_linear"] == 2


def smooth_field(dtype, nodes=40, width=32):
    """Two far clusters, in each of which neighbours differ by a millionth of that distance."""
    x = torch.sin(torch.arange(nodes)[:, None] * 0.01 * torch.randn(width) + 6 * torch.rand(width))
    x[: nodes // 2, 0], x[nodes // 2 :, 0] = 54_000, -54_000
    senders = 2 * index(nodes // 2, 4 * nodes)
    return x.to(DEVICE, dtype).requires_grad_(), senders, senders + 1


DIFFERENCES = {
    "alone": lambda x, s, r, w: F.linear(x[s] - x[r], w),
    # Nothing larger hides its error here, in the result or in the weight's gradient.
    "after the centre": lambda x, s, r, w: F.linear(
        torch.cat([x[r], x[s] - x[r]], -1), torch.cat([torch.zeros_like(w), w], 1)
    ),
    "beside edge features": lambda x, s, r, w: F.linear(
        torch.cat([x[s] - x[r], (x[r] * 0).detach()], -1), w.repeat(1, 2)
    ).relu(),
}


def matmuls_on_edges(graph, edges):
    matmuls = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    return [node for node in matmuls if len(node.meta["val"]) == edges]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", DIFFERENCES)
def test_differences_on_a_smooth_field(name, dtype):
    x, senders, receivers = smooth_field(dtype)
    backend = check(DIFFERENCES[name], (x, senders, receivers, weight(32, 32, dtype=dtype)))
    assert not backend.reasons("split_linear")
    assert len(backend.calls("sum_by_both")) == 1
    assert not matmuls_on_edges(backend.graphs[1], len(senders))


def test_differences_of_float32_rows_under_autocast_through_inductor():
    fn = DIFFERENCES["after the centre"]
    x, senders, receivers = smooth_field(torch.float32)
    arguments = x, senders, receivers, weight(32, 32)
    settings = {"context": lambda: torch.autocast(DEVICE, torch.half)}
    assert not matmuls_on_edges(check(fn, arguments, **settings).graphs[1], len(senders))
    torch.compiler.reset()
    assert_same(fn, arguments, compile_for_real, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_edge_conv_on_a_batch(dynamic):
    def fn(x, at, w):
        own = x[:, at[1]]
        return F.linear(torch.cat([own, x[:, at[0]] - own], -1), w)

    arguments = rand(2, NODES, 8), edges() - 1, weight(WIDTH, 16)
    assert "projected 2 of 2" in str(check(fn, arguments, ALONE, dynamic=dynamic).report)


def test_rows_of_two_tables_stay_on_the_edges():
    def fn(x, s, r, w):
        return F.linear((x + 0)[s] - x[r], w)

    backend = check(fn, (*smooth_field(torch.float32), weight(32, 32)), ALONE)
    assert "two rows of one table" in backend.reasons("split_linear")
