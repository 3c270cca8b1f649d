"""The rules on edges that are counted only when the graph runs."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, EDGES, NODES, WIDTH, Traced, assert_same, check, graph, index, rand
from support.networks import Network

from meshfuse.graph.estimates import NEIGHBOURS, likely_elements


class WithinRadius(torch.nn.Module):
    def __init__(self, **style):
        super().__init__()
        self.network = Network(**style)

    def forward(self, x, points, radius):
        offsets = points[:, None] - points
        receivers, senders = (offsets.square().sum(-1) < radius).nonzero().unbind(1)
        e = offsets[receivers, senders].repeat(1, WIDTH // 2)
        return self.network(x, e.to(x.dtype), senders, receivers)[0]


def radius_inputs(radius=0.3):
    points = torch.randint(8, (NODES, 2), device=DEVICE) / 8
    return rand(NODES, WIDTH), points, torch.tensor(radius, device=DEVICE)


@pytest.mark.parametrize("style", [{}, {"checkpoint": True, "sum": "mean"}], ids=str)
def test_a_radius_graph_is_fused_once_for_any_number_of_edges(style):
    backend, model = Traced(), WithinRadius(**style)
    for radius in (0.3, 2.0, -1.0):  # some edges, all and none
        compiler = {"backend": backend, "fullgraph": True}
        assert_same(model, radius_inputs(radius), lambda m: torch.compile(m, **compiler))  # noqa: B023
    assert backend.record.graphs == 1
    assert backend.applied.items() >= {"split_linear": 1, "affine": 2, "norm": 2}.items()
    assert not backend.calls("index_put") + backend.calls("index_add")


@pytest.mark.parametrize(
    ("name", "heads", "dynamic"), [("GATv2Conv", 1, False), ("GATConv", 2, True)]
)
def test_layers_that_add_self_loops_share_them(name, heads, dynamic):
    nn = pytest.importorskip("torch_geometric.nn")

    class Both(torch.nn.ModuleList):
        def forward(self, x, edges):
            return self[1](self[0](x, edges), edges)

    model = Both([getattr(nn, name)(8, 16, heads), nn.GCNConv(16 * heads, 16)]).to(DEVICE)
    arguments = rand(NODES, 8), torch.stack([index(), index()])
    backend = check(model, arguments, dynamic=dynamic, eps=1e-6)
    assert backend.applied["messages"] == len(backend.calls("sort_index")) == 2


def kept(x, e, senders, receivers):
    mask = senders != receivers
    return x, e[mask], senders[mask], receivers[mask]


def sum_by_offsets(x, e, senders, receivers):
    counts = torch.zeros_like(x[:, 0], dtype=torch.long).index_add(
        0, receivers, torch.ones_like(receivers)
    )
    return torch.segment_reduce(x[senders].tanh(), "sum", offsets=F.pad(counts.cumsum(0), (1, 0)))


def square(x):
    return x.T @ x / NODES


def summed(x, rows, receivers):
    return torch.zeros_like(x).index_add(0, receivers, rows)


@pytest.mark.parametrize(
    ("rule", "fn"),
    [
        ("segment_sum", lambda x, e, s, r: summed(x, e, r)),
        ("segment_sum", lambda x, e, s, r: torch.stack([x, -x])[:, s]),
        ("sorted_segments", sum_by_offsets),
        ("messages", lambda x, e, s, r: summed(x, x[s] * e.sum(-1, keepdim=True), r)),
        ("messages", lambda x, e, s, r: summed(x, x[s] * e.sum(-1)[:, None], r)),
        ("affine", lambda x, e, s, r: (F.linear(e, square(x)), F.linear(e, square(x.sin())))),
        ("affine", lambda x, e, s, r: F.linear(F.gelu(F.linear(e, square(x))), x)),
        ("split_linear", lambda x, e, s, r: F.linear(x[s] - x[r], square(x))),
        ("split_linear", lambda x, e, s, r: F.linear(torch.stack([x, -x])[:, s], square(x)).relu()),
        ("norm", lambda x, e, s, r: F.layer_norm(e, [WIDTH]) + e),
        ("norm", lambda x, e, s, r: F.rms_norm(torch.stack([e, -e]), [WIDTH])),
    ],
)
def test_each_rule(rule, fn):
    assert rule in check(lambda *given: fn(*kept(*given)), graph(), eps=1e-6).applied


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, e, s, r: F.linear(x, e).relu(),
        lambda x, e, s, r: F.linear(F.linear(e.T, e.T).relu(), x),
        lambda x, e, s, r: F.linear(x[0], e).relu(),
        lambda x, e, s, r: (lambda v: v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1))(
            e[:, 0]
        ),
        lambda x, e, s, r: summed(x @ e.T, (x @ e.T)[s].sin(), r),
    ],
)
def test_widths_that_depend_on_the_data_keep_eagers_results(fn):
    check(lambda *given: fn(*kept(*given)), graph(), eps=1e-6)


@pytest.mark.parametrize(
    "count",
    [
        lambda x, s, r: x[s[s != r]],
        lambda x, s, r: x[s[(s != r).flatten()]],
        lambda x, s, r: x[s[:, None][:, 0].unique()],
        lambda x, s, r: x[summed(x, x[s], r).nonzero()[:, 0]],
    ],
)
def test_a_count_that_is_repeated(count):
    x, _, *ends = graph()
    check(lambda *given: count(*given).sum(0) * count(*given).sin().sum(0), (x, *ends))


def test_the_guesses():
    def fn(points, edges):
        return edges[:, edges[0] != edges[1]], (torch.cdist(points, points) < 1).nonzero()

    def backend(module, _inputs):
        found.extend(map(likely_elements, module.graph.output_node().all_input_nodes))
        return module.forward

    found, arguments = [], (torch.randn(100, 3), torch.stack([index(), index()]))
    torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)(*arguments)
    assert found == [2 * EDGES, 2 * 100 * NEIGHBOURS]
