"""Other people's models match eager in outputs and gradients, and their steps are fused."""

import copy
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from support import DEVICE, Traced, check
from support.pages import blocks

import meshfuse
from meshfuse.bench import libraries, library_suite
from meshfuse.bench.job import Job


def needs(*modules):
    missing = [name for name in modules if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; see docs/libraries.md")


def run(model, size=40, **settings):
    inputs = [value.to(DEVICE) for value in model.inputs(size)]
    return check(model.module.to(DEVICE), inputs, **{"eps": 2e-6} | settings)


def assert_fused(backend, steps):
    """No gather or scatter of rows is left, in either direction. A mean still counts its edges."""
    left = "index index_put index_select scatter_add scatter_reduce gather".split()
    assert not [node for name in left for node in backend.calls(name) if node.meta["val"].ndim > 1]
    assert backend.applied["segment_sum"] >= steps


@needs("physicsnemo", "torch_scatter")
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"do_concat_trick": True},
        {"num_processor_checkpoint_segments": 2},
        {"aggregation": "mean"},
    ],
    ids=str,
)
def test_meshgraphnet(variant):
    assert_fused(run(libraries.meshgraphnet(16, 2, **variant)), 2)


@needs("physicsnemo", "torch_scatter", "torch_sparse")
@pytest.mark.parametrize(
    "variant",
    [{}, {"do_concat_trick": True}, {"checkpointed": True}, {"aggregation": "mean"}],
    ids=str,
)
def test_graphcastnet(variant):
    assert_fused(run(libraries.graphcastnet(16, 3, 1, 6, **variant)), 5)


@needs("anemoi")
def test_anemoi():
    assert_fused(run(libraries.anemoi_processor(16, 2)), 2)


@needs("anemoi")
def test_anemois_mapper():
    assert_fused(run(libraries.anemoi_mapper(16), size=6), 1)


@needs("anemoi")
def test_anemois_graph_transformer():
    backend = run(libraries.anemoi_transformer(64, 2, heads=2), size=12)
    assert_fused(backend, 2)
    assert backend.applied["messages"] == 2
    assert backend.calls("head_matmuls")


@pytest.mark.gpu
@needs("anemoi")
def test_anemois_graph_transformer_learns_in_bfloat16_as_in_float32():
    model = libraries.anemoi_transformer(512, 4, heads=8)
    x, edges, e = (value.to(DEVICE) for value in model.inputs(10_000))
    # To be learnt: a mean over the neighbours, weighted by a feature of the edge.
    target = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * e[:, :1].sigmoid()) / 3

    def losses(is_ours):
        net = copy.deepcopy(model.module).to(DEVICE)
        optimiser, curve = torch.optim.AdamW(net.parameters(), 3e-4), []
        step = torch.compile(net, backend="meshfuse") if is_ours else net
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_ours):
            assert meshfuse.explain(net, (x, edges, e)).applied["messages"] == 4
        for _ in range(200):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_ours):
                loss = (step(x, edges, e) - target).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.detach())
        return torch.stack(curve).view(20, 10).mean(1)

    exact, ours = losses(False), losses(True)
    print(exact.tolist(), ours.tolist())
    assert exact[-1] < exact[0] / 4
    torch.testing.assert_close(ours, exact, rtol=0.05, atol=0)


@needs("neuralop")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_neuraloperators_block_with_the_docs_function(reduction, monkeypatch):
    import neuralop.layers.gno_block

    sizes = {"channel_mlp_layers": [32, 32], "use_open3d_neighbor_search": False}
    block = neuralop.layers.gno_block.GNOBlock(32, 32, 3, 0.4, reduction=reduction, **sizes)
    sources, targets = torch.rand(30, 3, device=DEVICE), torch.rand(8, 3, device=DEVICE)
    targets[0] = 9  # with no neighbour
    arguments = sources, targets, torch.randn(30, 32, device=DEVICE)
    unchanged, home = block.to(DEVICE)(*arguments), neuralop.layers.integral_transform
    monkeypatch.setattr(home, "segment_csr", home.segment_csr)  # puts it back afterwards
    exec(
        blocks("docs/libraries.md", "python")[0],
        {"torch": torch, "neuralop": neuralop, "__name__": __name__},
    )
    torch.testing.assert_close(block(*arguments), unchanged)
    assert {"messages", "affine"} <= check(block, arguments, eps=2e-6).applied.keys()


@needs("torch_geometric")
def test_message_passing():
    assert_fused(run(libraries.message_passing(16)), 1)


@needs("torch_geometric")
@pytest.mark.parametrize("layer", [libraries.edge_conv, libraries.gine_conv])
def test_geometrics_own_layers(layer):
    assert run(layer(16)).applied["affine"]


@needs("torch_geometric")
@pytest.mark.parametrize(
    "layer", [partial(libraries.convolution, "GCNConv", 16), libraries.pna_conv], ids=["GCN", "PNA"]
)
def test_the_suites_convolutions(layer):
    assert run(layer(16), size=12).applied["messages"]


@needs("transformers")
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("T5ForConditionalGeneration", {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1}),
        ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2}),
    ],
    ids=["T5", "GPT-2"],
)
def test_transformers(head, settings):
    backend = run(libraries.transformer(head, 10, vocab_size=101, **settings))
    assert backend.applied["norm"] >= 3
    assert backend.applied["affine"]


@needs("torch_geometric")
def test_the_suite_times_changing_meshes_and_judges_them(plain_cpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda *x: model(*x) * scale)
    monkeypatch.setattr(library_suite, "explain", lambda *_, **__: Traced().report)
    monkeypatch.setattr(library_suite, "SECONDS", 0)
    model = libraries.message_passing(16)
    next(model.module.parameters()).requires_grad_(False)  # as Marian's positions are
    case = library_suite.Workload("small", "", lambda: model, (90, 120))
    for scale in (1, 1.5):
        result = library_suite.measure(case, torch.device(DEVICE), Job())
        assert result.accurate == (scale == 1)
        assert result.figures["speedup"] > 0
