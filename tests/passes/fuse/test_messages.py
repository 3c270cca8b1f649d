"""The rule `messages`: any work between gathers and reductions, without a row for each edge."""

import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    EDGES,
    FORCE,
    NODES,
    Traced,
    assert_same,
    check,
    compile_for_real,
    evaluate,
    index,
    rand,
    weight,
    wide_on_edges,
)
from torch.utils.checkpoint import checkpoint

from meshfuse.passes.fuse.messages import rule
from meshfuse.passes.fuse.messages.region import reduction_of
from meshfuse.rows.schedule import read_stage

HEADS, SIZE = 3, 12  # neither is a power of two
WIDTH = HEADS * SIZE


def reduce(values, receivers, how="sum", nodes=NODES, dim=0):
    """As PyTorch Geometric spells it."""
    line = [-1 if axis == dim else 1 for axis in range(values.ndim)]
    shape = [nodes if axis == dim else size for axis, size in enumerate(values.shape)]
    at = receivers.view(line).expand_as(values)
    return values.new_zeros(shape).scatter_reduce_(dim, at, values, how, include_self=False)


def softmax(scores, receivers, nodes=NODES, dim=0):
    top = reduce(scores.detach(), receivers, "amax", nodes, dim)
    weights = (scores - top.index_select(dim, receivers)).exp()
    total = reduce(weights, receivers, "sum", nodes, dim) + 1e-16
    return weights / total.index_select(dim, receivers)


def fused(fn, arguments, rules=1, **settings):
    backend = check(fn, arguments, **settings)
    assert backend.applied.get("messages") == rules, backend.report
    return backend


def node_rows(count=1, *shape, **settings):
    return [rand(NODES, *shape or (HEADS, SIZE), **settings) for _ in range(count)]


MESSAGES = {
    "activations": lambda a, b, w, p: F.leaky_relu(a, 0.2) + F.silu(b) * F.gelu(a - b).tanh(),
    "kinks": lambda a, b, w, p: a.relu() + b.abs() + (a * b).clamp(-0.5, 1) + F.elu(a + b),
    "powers": lambda a, b, w, p: (a.square() + 1) ** 1.7 / (b**2 + 1).sqrt() + F.softplus(-a),
    "selections": lambda a, b, w, p: torch.where(a > b, a, -1.0).masked_fill(b < -1, 2) * (a > 0),
    "a weight and a gate": lambda a, b, w, p: w[:, None, None] * a * (b * p).sigmoid(),
    "a dot product": lambda a, b, w, p: (a * b).sum(-1, keepdim=True).sin() * a,
    "einsum": lambda a, b, w, p: torch.einsum("ehc,ehc->eh", a, b).unsqueeze(-1) * b,
    "a mean over heads": lambda a, b, w, p: (a * b).mean(1) + a.amax(1),
    "a norm": lambda a, b, w, p: F.layer_norm(a + b, (SIZE,), p[0]) / a.norm(dim=-1, keepdim=True),
    "normalize": lambda a, b, w, p: (
        F.normalize(a - b, dim=-1) * F.normalize(b * (w[:, None, None] > 0), 1, 2)
    ),
    "flattened heads": lambda a, b, w, p: (a * b.softmax(-1)).flatten(1) * p.flatten(),
    "angles": lambda a, b, w, p: torch.atan2(a, b) + a.atan() * b.erfc() + (a / 9).asin().sinh(),
    "periodic": lambda a, b, w, p: (
        (a - b) % 1.5 + a - 2 * (a / 2).round() + (b // 0.75).detach() * a
    ),
    "in place": lambda a, b, w, p: (a + b).mul_(w.view(-1, 1, 1)).tanh_(),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_any_work_on_rows(name):
    def fn(x, y, w, p, senders, receivers):
        return reduce(MESSAGES[name](x[senders], y[receivers], w, p), receivers)

    arguments = *node_rows(2), rand(EDGES), rand(HEADS, SIZE), index(), index()
    assert not wide_on_edges(fused(fn, arguments, eps=1e-6), SIZE)


def stages(backend):
    return [read_stage(call.args[2]) for call in backend.calls("walk_segments")]


@pytest.mark.parametrize("how", ["sum", "amax"])
def test_a_mean_over_many_heads_is_kept_only_to_find_a_maximum(how):
    def fn(x, y, senders, receivers):
        return reduce((x[senders] * y[receivers]).mean(1).sin(), receivers, how)

    backend = fused(fn, (*node_rows(2, 8, 4), index(), index()), eps=1e-6)
    is_kept = any(output.kind == "edges" for stage in stages(backend) for output in stage.outputs)
    assert is_kept == any(stage.is_exact for stage in stages(backend)) == (how == "amax")


def attention(q, k, v, a, w, b, senders, receivers, dim=0, nodes=NODES):
    e = F.linear(a, w, b).unflatten(-1, (HEADS, -1))
    keys, values = (t.index_select(dim, senders) + e for t in (k, v))
    scores = (q.index_select(dim, receivers) * keys).sum(-1) / math.sqrt(SIZE)
    weights = softmax(scores, receivers, nodes, dim)
    return reduce(values * weights[..., None], receivers, "sum", nodes, dim)


def attention_arguments(depth=3, batch=(), senders=NODES, edges=EDGES, **settings):
    tables = (rand(*batch, rows, HEADS, SIZE, **settings) for rows in (NODES, senders, senders))
    linear = rand(edges, depth, **settings), weight(WIDTH, depth, **settings)
    return *tables, *linear, rand(WIDTH, **settings), index(senders, edges), index(NODES, edges)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "is_folded"), [(3, True), (7, False)])
def test_attention_with_an_edge_linear(depth, is_folded, dtype):
    eps = 1e-6 if dtype == torch.float32 else None
    backend = fused(attention, attention_arguments(depth, senders=20, dtype=dtype), eps=eps)
    assert bool(backend.calls("head_matmuls")) == is_folded
    assert not wide_on_edges(backend, WIDTH)
    assert [stage.is_exact for stage in stages(backend)] == [False] * 6
    assert len(backend.calls("sort_index")) == 2


def test_attention_with_a_single_head():
    def fn(x, senders, receivers):
        weights = softmax((x[senders] * x[receivers]).sum(-1), receivers)
        return reduce(x[senders] * weights[..., None], receivers)

    assert not wide_on_edges(fused(fn, (*node_rows(1, 1, SIZE), index(), index()), eps=1e-6), SIZE)


def test_inference_sorts_only_the_receivers():
    backend = fused(attention, attention_arguments(grad=False), eps=1e-6)
    assert len(backend.calls("sort_index")) == 1


FOLDS = {
    "scaled queries": lambda q, k, v, e, p: ((q * 0.5 * (k - e)).sum(-1), v),
    "two products": lambda q, k, v, e, p: ((q * k).sum(-1) - (e * q).sum(-1) / 3, 2 * e - v),
    "a learnt vector": lambda q, k, v, e, p: (F.leaky_relu((e * p).sum(-1) + k.sum(-1)), e),
    "the senders' keys": lambda q, k, v, e, p: ((k * e).sum(-1), v + 1 + e),
}
NEAR_FOLDS = {
    "an activation": lambda q, k, v, e, p: ((F.leaky_relu(q + k + e) * p).sum(-1), v),
    "a square": lambda q, k, v, e, p: ((e * (e + k)).sum(-1), v),
    "a gate": lambda q, k, v, e, p: ((q * k).sum(-1), v * e),
    "its own score": lambda q, k, v, e, p: ((q * k).sum(-1), e * e.sum(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", FOLDS | NEAR_FOLDS)
def test_a_thin_linear_is_folded_where_the_message_is_linear_in_it(name):
    def fn(q, k, v, a, w, b, senders, receivers, p):
        e = F.linear(a, w, b).view(-1, HEADS, SIZE)
        scores, values = (FOLDS | NEAR_FOLDS)[name](q[receivers], k[senders], v[senders], e, p)
        return reduce(softmax(scores, receivers).unsqueeze(-1) * values, receivers)

    backend = fused(fn, (*attention_arguments(), rand(1, HEADS, SIZE)), eps=1e-6)
    assert bool(backend.calls("head_matmuls")) == (name in FOLDS)
    assert not wide_on_edges(backend, WIDTH)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_folded_linear_whose_terms_cancel(dtype):
    """The edge's features are two large coordinates, and the linear takes their difference."""
    q, k, v, a, w, b, *indices = attention_arguments(2, dtype=dtype)
    a, w = (t.detach().requires_grad_() for t in (a + 100, w[:, :1] * torch.tensor([1, -1]).to(w)))
    assert fused(attention, (q, k, v, a, w, b, *indices)).calls("head_matmuls")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_shares_the_plan(dynamic):
    def fn(scale, *rest):
        q, *rest = rest
        return attention(q, *rest, dim=1), reduce(q[:, rest[-2]] * scale, rest[-1], "amax", dim=1)

    arguments = rand(2, 1, HEADS, 1), *attention_arguments(batch=[2])
    backend = fused(fn, arguments, 2, dynamic=dynamic, eps=1e-6)
    assert {str(call.args[1]) for call in backend.calls("sort_index")} <= {str(NODES)} or dynamic
    assert all(call.meta["val"][0].shape[0] == EDGES for call in backend.calls("sort_index"))


def test_meshes_of_other_sizes_share_the_graph():
    def fn(q, *rest):
        return attention(q, *rest, nodes=len(q))

    compiled = torch.compile(fn, backend=(backend := Traced()), dynamic=True)
    for senders, edges in [(20, EDGES), (31, 150)]:
        arguments = attention_arguments(senders=senders, edges=edges)
        assert_same(fn, arguments, lambda _: compiled, eps=1e-6)
    assert len(backend.rewritten) == 1
    assert backend.applied["messages"] == 1


@pytest.mark.parametrize("edges", [1, 2, 330])
def test_degrees_from_none_to_hundreds(edges):
    """Node 1 gets most edges, which are reduced in parts. The last nodes get none."""

    def fn(x, t, senders, receivers):
        rows = x[senders].sin()
        kinds = [reduce(rows, receivers, how) for how in ("mean", "amax", "amin")]
        return *kinds, reduce(rows * softmax(rows * t, receivers), receivers)

    senders, receivers = index(NODES, edges), index(NODES - 3, edges)
    receivers[: 2 * edges // 3], senders[edges // 2 :] = 1, 5
    backend = check(fn, (rand(NODES, 8), rand(1), senders, receivers), eps=1e-6)
    assert backend.applied["messages"] == 1 or edges == 1


def test_no_edges():
    def fn(x, senders, receivers):
        return reduce(x[senders].exp(), receivers, "amax")

    check(fn, (rand(NODES, 8), index(count=0), index(count=0)))


STARTS = {
    "zeros": lambda like: (torch.zeros_like(like), False),
    "zeros that count": lambda like: (torch.zeros_like(like), True),
    "a filled tensor": lambda like: (torch.empty_like(like).fill_(-2), True),
    "minus infinity": lambda like: (torch.full_like(like, -math.inf), True),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("start", STARTS)
def test_ties_share_the_gradient_as_in_eager(start, dtype):
    def fn(x, e, senders, receivers):
        base, includes = STARTS[start](x)
        return base.index_reduce(0, receivers, x[senders] + e, "amax", include_self=includes)

    x, e = (rand(rows, 8, dtype=dtype).detach().round().requires_grad_() for rows in (NODES, EDGES))
    arguments, backend = (x, e, index(), index(NODES - 1)), Traced()
    ours = evaluate(fn, arguments, lambda fn: torch.compile(fn, backend=backend))
    eps = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, evaluate(fn, arguments), rtol=eps, atol=eps)
    assert backend.applied["messages"] == 1


@pytest.mark.parametrize("edges", [EDGES, 400])
def test_nan_and_infinity_come_out(edges):
    def fn(x, senders, receivers):
        rows = x[senders] * 2
        return [reduce(rows, receivers, how, 4) for how in ("sum", "amax", "amin")]

    x, indices = rand(NODES, 8, grad=False), (index(count=edges), index(4, edges))
    x[1, 2], x[2, 3], x[3, 4] = math.nan, math.inf, -math.inf
    ours = torch.compile(fn, backend=Traced())(x, *indices)
    torch.testing.assert_close(ours, fn(x, *indices), equal_nan=True, atol=1e-4, rtol=1e-4)


def test_attention_weights_that_the_caller_takes():
    def fn(x, y, senders, receivers):
        weights = softmax((x[senders] * y[receivers]).sum(-1), receivers)
        entropy = (weights * weights.log()).sum()
        return reduce(x[senders] * weights[..., None], receivers), weights, weights.T, entropy

    assert not wide_on_edges(fused(fn, (*node_rows(2), index(), index()), eps=1e-6), WIDTH)


@pytest.mark.parametrize("returns_them", [False, True])
def test_dropout_on_attention_weights(returns_them):
    def fn(x, senders, receivers):
        weights = softmax(x[senders].sum(-1), receivers)
        first, second = (F.dropout(weights, 0.4, training=True) for _ in range(2))
        total = reduce(x[senders] * (first - second / 2)[..., None], receivers)
        return (total, first) if returns_them else total

    def seeded(fn):
        return lambda *given: (torch.manual_seed(1), fn(*given))[1]

    arguments, backend = (*node_rows(), index(), index()), Traced()
    with torch._inductor.config.patch(fallback_random=True):
        ours = evaluate(fn, arguments, lambda fn: seeded(torch.compile(fn, backend=backend)))
    torch.testing.assert_close(ours, evaluate(fn, arguments, seeded), atol=1e-5, rtol=1e-5)
    assert backend.applied["messages"] == 1
    assert not wide_on_edges(backend, WIDTH)


def test_a_message_that_is_also_returned_is_read_from_memory():
    def fn(x, e, senders, receivers):
        message = (x[senders] + e).tanh()
        return x.index_add(0, receivers, message * x[senders]), message

    fused(fn, (rand(NODES, 8), rand(EDGES, 8), index(), index()))


def test_two_layers_without_a_linear_between_them():
    def fn(x, w, senders, receivers):
        for _ in range(2):
            x = reduce((x[senders] - x[receivers]) * w.exp(), receivers).tanh()
        return x

    fused(fn, (rand(NODES, 8), rand(EDGES, 1), index(), index()), 2, eps=1e-6)


def test_the_search_for_other_reductions_ends_at_the_next_layer(monkeypatch):
    def looks(layers):
        def fn(x, senders, receivers):
            for _ in range(layers):
                rows = x[senders].sin()
                x = reduce(rows, receivers, "sum", 4) + reduce(rows, receivers, "amax", 4)
            return x

        monkeypatch.setattr(rule, "reduction_of", spy := Mock(wraps=reduction_of))
        fused(fn, (rand(4, 4, grad=False), index(4, 5), index(4, 5)), layers)
        return spy.call_count

    assert looks(6) < 3 * looks(3)


def test_a_table_may_be_overwritten_afterwards():
    def fn(x, senders, receivers):
        x = x * 2
        x += reduce(x[senders].sin(), receivers)
        return x

    fused(fn, (rand(NODES, 8), index(), index()))


@pytest.mark.parametrize("victim", ["table", "index"])
def test_a_write_on_the_way_declines(victim):
    def fn(x, senders, receivers):
        x, senders = x * 2, senders.clone()
        rows = x[senders].sin()
        {"table": x, "index": senders}[victim][:3] = 0
        return reduce(rows, receivers)

    backend = check(fn, (rand(NODES, 8, grad=False), index(), index()))
    assert "may be written on the way" in backend.reasons("messages")


def test_in_a_checkpoint():
    def fn(*given):
        return checkpoint(attention, *given, use_reentrant=False)

    assert len(fused(fn, attention_arguments(), eps=1e-6).calls("sort_index")) == 2


def test_under_autocast():
    backend = fused(
        attention, attention_arguments(), context=lambda: torch.autocast(DEVICE, torch.half)
    )
    assert not wide_on_edges(backend, WIDTH)


def test_through_inductor_with_the_same_bits_each_time():
    arguments, compiled = attention_arguments(), compile_for_real(attention)
    assert_same(attention, arguments, lambda _: compiled, eps=1e-6)
    first, second = (evaluate(compiled, arguments) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_negative_index_wraps_only_where_it_does_in_eager():
    def fn(x, senders, receivers):
        return reduce(x[senders].sin(), receivers)

    x, senders, receivers = rand(NODES, 8), index(), index()
    fused(fn, (x, senders - NODES, receivers))
    if DEVICE == "cpu":  # on a GPU the assertion ends the process
        with pytest.raises(IndexError, match="out of range"):
            torch.compile(fn, backend=Traced())(x, senders, receivers - 1)


def test_a_maximum_into_uninitialised_memory():
    def fn(x, senders, receivers):
        rows = x[senders].sin()
        return x.new_empty(x.shape).index_reduce_(0, receivers, rows, "amax", include_self=False)

    every_node = torch.arange(EDGES, device=DEVICE) % NODES
    fused(fn, (rand(NODES, 8, grad=False), index(), every_node))


@pytest.mark.parametrize(
    "settings", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}], ids=str
)
@pytest.mark.parametrize("trains", [False, True])
def test_an_embedding_is_a_gather_unless_its_gradient_differs(trains, settings):
    def fn(x, senders, receivers):
        return reduce(F.embedding(senders, x * 2, **settings).sin(), receivers)

    backend = fused(fn, (rand(NODES, 8, grad=trains), index(), index()))
    is_gather = not settings or not (trains or "max_norm" in settings)
    assert bool(wide_on_edges(backend, 8)) != is_gather
    assert ("skips padding" in backend.reasons("segment_sum")) == (
        trains and not is_gather and "max_norm" not in settings
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_mean_as_torch_scatter_computes_it(dynamic):
    def scatter(rows, at, nodes):
        for _ in rows.shape[1:]:
            at = at.unsqueeze(-1)
        zeros = torch.zeros([nodes, *rows.size()[1:]], dtype=rows.dtype, device=rows.device)
        return zeros.scatter_add_(0, at.expand(rows.size()), rows)

    def fn(x, senders, receivers):
        sums = scatter(x[senders].sin(), receivers, len(x))
        counts = scatter(torch.ones(receivers.size(), device=DEVICE), receivers, len(x))
        counts[counts < 1] = 1
        return sums.true_divide_(counts[:, None, None].expand(sums.size()))

    backend = fused(fn, (*node_rows(), index(), index(NODES - 1)), dynamic=dynamic)
    assert not wide_on_edges(backend, WIDTH)


def test_slices_of_gathered_rows():
    def fn(x, senders, receivers):
        gate, value = x[senders].chunk(2, -1)
        return reduce(gate.sigmoid() * value * x[receivers][:, :8], receivers)

    assert not wide_on_edges(fused(fn, (rand(NODES, 16), index(), index())), width=8)


def test_near_misses():
    def plain(e, w, receivers):
        return reduce(e @ w, receivers)

    def wide(x, senders, receivers):
        return reduce(x[senders].sin(), receivers)

    assert "messages" not in check(plain, (rand(EDGES, 32), weight(32, 32), index())).applied
    too_wide = check(wide, (rand(NODES, 4100, grad=False), index(count=3), index(count=3)))
    assert "too wide" in too_wide.reasons("messages")
    thin = check(wide, (rand(NODES, 3), index(), index()), {})
    assert "do not repay a sort" in thin.reasons("messages") or "too small" in thin.reasons(
        "messages"
    )


def pyg_layers():
    nn = pytest.importorskip("torch_geometric.nn")
    degrees = torch.tensor([0, 2, 3, 4, 3])
    pna = ["mean", "min", "max", "std"], ["identity", "amplification"], degrees
    return {
        "TransformerConv": lambda: nn.TransformerConv(8, SIZE, HEADS, edge_dim=4),
        "GATConv": lambda: nn.GATConv(8, SIZE, HEADS, add_self_loops=False, edge_dim=4),
        "GATv2Conv": lambda: nn.GATv2Conv(8, SIZE, HEADS, add_self_loops=False, edge_dim=4),
        "GENConv": lambda: nn.GENConv(8, WIDTH, learn_t=True, edge_dim=4, norm=None),
        "PNAConv": lambda: nn.PNAConv(WIDTH, WIDTH, *pna, edge_dim=4),
        "ResGatedGraphConv": lambda: nn.ResGatedGraphConv(8, WIDTH, edge_dim=4),
        "GINEConv": lambda: nn.GINEConv(torch.nn.Sequential(torch.nn.Linear(WIDTH, 8)), edge_dim=4),
    }


@pytest.mark.parametrize(
    "name",
    "TransformerConv GATConv GATv2Conv GENConv PNAConv ResGatedGraphConv GINEConv".split(),
)
def test_layers_of_pytorch_geometric(name):
    layer = pyg_layers()[name]().to(DEVICE)
    x = rand(NODES, WIDTH if name in ("PNAConv", "GINEConv") else 8)
    arguments = x, torch.stack([index(), index()]), rand(EDGES, 4, grad=False)
    backend = check(layer, arguments, FORCE | {"meshfuse.disable": ["affine"]}, eps=1e-5)
    assert backend.applied["messages"]
    assert not wide_on_edges(backend, WIDTH)


def test_a_default_that_follows_from_the_dtype():
    def fn(x, senders, receivers):
        return reduce(x[senders].nan_to_num() / 64, receivers)

    x = rand(NODES, 8, dtype=torch.half, grad=False)
    x[:, 0] = math.inf
    arguments = x, index(), index()
    ours = torch.compile(fn, backend=Traced())(*arguments)
    torch.testing.assert_close(ours, fn(*arguments), rtol=1e-2, atol=1e-2)


def test_a_mask_that_is_repeated_and_moved_to_the_device():
    def fn(x, senders, receivers):
        rows = x[senders]
        is_large = (rows.sum(-1, keepdim=True) > 0).expand_as(rows).flatten(1)
        mask = (is_large & (rows.flatten(1) < 1)).to(x.device, x.dtype)
        return reduce(rows.flatten(1) * mask, receivers)

    assert not wide_on_edges(fused(fn, (rand(NODES, 2, 4), index(), index())), width=8)


@pytest.mark.parametrize("pick", [lambda m: m[0], lambda m: m[1], lambda m: m.sum(0)])
def test_a_message_ends_where_a_batch_axis_is_dropped(pick):
    def fn(x, senders, receivers):
        rows = pick(x[:, senders].sin()) * x[0][receivers]
        return rows.new_zeros(NODES, WIDTH).index_add(0, receivers, rows)

    assert "messages" in check(fn, [rand(2, NODES, WIDTH), index(), index()]).applied


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_first_layer_keeps_only_its_activation(dtype):
    def fn(x, a, senders, receivers, w1, b, w2):
        joined = torch.cat([x[senders], x[receivers], a], -1)
        return F.linear(F.softplus(F.linear(joined, w1, b)), w2)

    shapes = (NODES, 80), (EDGES, 3)
    parameters = weight(320, 163, dtype=dtype), rand(320, dtype=dtype), weight(8, 320, dtype=dtype)
    backend = fused(fn, [*(rand(*s, dtype=dtype) for s in shapes), index(), index(), *parameters])
    saved = backend.graphs[0].graph.output_node().all_input_nodes
    assert sum(node.meta["val"].numel() == EDGES * 320 for node in saved) == 1
