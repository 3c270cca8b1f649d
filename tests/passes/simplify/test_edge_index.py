import copy

import pytest
import torch
from support import DEVICE, NODES, WIDTH, Traced, index, rand
from torch.utils.checkpoint import checkpoint

geometric = pytest.importorskip("torch_geometric")


def edges(order=None):
    plain = geometric.EdgeIndex(torch.stack([index(), index()]), sparse_size=(NODES, NODES))
    return plain.sort_by(order)[0].fill_cache_() if order else plain


def compared(fn, wrapped):
    """Against eager, in the result and in the features' gradient."""
    x, backend = rand(NODES, WIDTH), Traced()
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    results = [each(x, copy.deepcopy(wrapped)) for each in (compiled, fn)]
    ours, eager = ((y, *torch.autograd.grad(y.sin().sum(), x)) for y in results)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    return backend


@pytest.mark.parametrize(
    ("name", "order"),
    [("GATv2Conv", None), ("TransformerConv", "col"), ("ResGatedGraphConv", "col")],
)
def test_two_layers_are_fused_and_share_their_plans(name, order):
    first, second = (getattr(geometric.nn, name)(WIDTH, WIDTH).to(DEVICE) for _ in range(2))
    backend = compared(lambda x, e: second(first(x, e), e), edges(order))
    assert backend.applied["messages"] == 2
    assert not backend.calls("index_put") + backend.calls("scatter_add")
    assert not backend.reasons("any")
    assert len(backend.calls("sort_index")) == 2


def test_in_a_checkpointed_region():
    layer = geometric.nn.ResGatedGraphConv(WIDTH, WIDTH).to(DEVICE)
    backend = compared(lambda x, e: checkpoint(layer, x, e, use_reentrant=False), edges())
    assert backend.applied["messages"] == 1


def test_a_write_to_the_index_is_seen():
    def fn(x, e):
        before = x.detach()[e[0]]
        e[0].copy_(e[1])
        return before * x[e[0]]

    assert compared(fn, edges()).applied["edge_index"]
