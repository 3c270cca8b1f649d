"""What only a GPU can show: real tiles, the same bits every run, and offsets beyond 2^31."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import FORCE, Traced, check, error, evaluate, graph, index
from support.networks import Network

from meshfuse.ops import segment_sum

pytestmark = pytest.mark.gpu


def lopsided(width, dtype):
    x, e, senders, receivers = graph(3001, 40011, width, dtype=dtype)
    receivers[::7], senders[:3000] = 5, 2999
    return x, e, senders, receivers


@pytest.mark.parametrize(
    ("dtype", "width", "style"),
    [
        (torch.bfloat16, 512, {}),
        (torch.bfloat16, 384, {"activation": "gelu", "depth": 3, "sums_residual": True}),
        (torch.bfloat16, 200, {"activation": "gelu_tanh", "sum": "mean"}),
        (torch.float16, 128, {"activation": "relu", "sum": "mean"}),
        (torch.float16, 1024, {"norm": torch.nn.RMSNorm}),
        (torch.float32, 256, {}),
    ],
    ids=str,
)
def test_wide_networks_are_accurate_and_repeat_their_bits(dtype, width, style):
    network, arguments = (
        Network(2, dtype, width=width, hidden=width, **style),
        lopsided(width, dtype),
    )
    applied = check(network, arguments).applied
    assert applied.get("affine", 0) + applied.get("dense_layers", 0) >= 4
    backend = Traced()
    runs = [
        evaluate(network, arguments, lambda fn: torch.compile(fn, backend=backend)) for _ in "ab"
    ]
    first, second = (run[0] + run[2] for run in runs)
    assert all(map(torch.equal, first, second))


def test_more_than_two_billion_elements():
    rows, width, nodes, tail = 4_200_000, 512, 1000, 3000
    if torch.cuda.mem_get_info()[0] < 44 << 30:
        pytest.skip("needs 44 GiB of free GPU memory")

    def step(e, table, w, i):
        m = F.layer_norm(F.linear(F.silu(F.linear(e, w) + table[i]), w), (width,))
        return e + m, torch.zeros_like(table).index_add(0, i, m)

    e, table, w = (
        torch.randn(n, width, device="cuda", dtype=torch.half).requires_grad_()
        for n in (rows, nodes, width)
    )
    w = w.detach() / width**0.5
    i = index(nodes - 1, rows)
    i[-tail:] = nodes - 1  # the last rows alone reach the last node

    def last_rows(fn, e, table, w, i):
        out, sums = fn(e, table, w, i)
        grads = torch.autograd.grad((out, sums), (e, table), (e.detach(), table.detach()))
        return out[-tail:], sums[-1], grads[0][-tail:], grads[1][-1]

    ours = last_rows(torch.compile(step, backend=Traced()), e, table, w, i)
    alone = last_rows(step, e[-tail:].double(), table.double(), w.double(), i[-tail:])
    assert max(map(error, ours, alone)) < 5e-3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("disabled", [[], ["dense_layers"]], ids=["on chip", "streamed"])
def test_a_weight_that_spans_two_billion_elements(transposed, disabled):
    memory = torch.empty(40 << 26, device="cuda", dtype=torch.half)
    strides = (1, 1 << 26) if transposed else (1 << 26, 1)
    w, v = (memory.as_strided((40, 40), strides, start).normal_() for start in (0, 64))
    x, backend = torch.randn(2, 40).to(w), Traced(FORCE | {"meshfuse.disable": disabled})

    def fn(x, w, v):
        return F.linear(x, w), F.linear(x, v), F.linear(-x, w).relu()

    ours = torch.compile(fn, backend=backend)(x, w, v)
    assert sum(backend.applied.values()) == 2
    assert max(map(error, ours, fn(x.double(), w.double(), v.double()))) < 1e-3


def test_one_huge_segment_is_not_slow():
    from triton.testing import do_bench

    values = torch.randn(300_000, 512, device="cuda", dtype=torch.bfloat16)
    even = index(10_000, len(values))
    times = [do_bench(lambda i=i: segment_sum(values, i, 10_000)) for i in (even, even * 0)]
    assert times[1] < 5 * times[0]


@pytest.mark.parametrize("name", ["TransformerConv", "GATv2Conv", "GENConv"])
def test_wide_messages_are_accurate_and_repeat_their_bits(name):
    settings = {"norm": None} if name == "GENConv" else {"heads": 6}
    settings |= {"add_self_loops": False} if name == "GATv2Conv" else {}
    kind = getattr(pytest.importorskip("torch_geometric.nn"), name)
    layer = kind(48, 48, edge_dim=4, **settings).cuda()
    x, e, senders, receivers = lopsided(48, torch.float32)
    arguments = x, torch.stack([senders, receivers]), e[:, :4]
    assert check(layer, arguments, eps=1e-6).applied["messages"] == 1
    compiled = partial(torch.compile, backend=Traced())
    first, second = (evaluate(layer, arguments, compiled) for _ in "ab")
    assert all(map(torch.equal, first[0] + first[2], second[0] + second[2]))


def test_messages_of_more_than_two_billion_elements():
    edges, width, nodes = 2_200_000, 1024, 100_000
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")

    def fn(x, e, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, (x[senders] + e).tanh())

    x = graph(nodes, 1, width, dtype=torch.bfloat16)[0]
    e = torch.randn(edges, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    senders, receivers = index(nodes, edges), torch.arange(edges, device="cuda") // 22
    sums = torch.compile(fn, backend=Traced())(x, e, senders, receivers)
    [grad] = torch.autograd.grad(sums, e, torch.ones_like(sums))
    last = (x[senders[-22:]].double() + e[-22:]).tanh().detach()  # the last node's edges
    assert error(sums[-1], last.sum(0)) < 1e-2
    assert error(grad[-22:], 1 - last.square()) < 1e-2
