"""The docs' `compile` setting, given to anemoi's own code as its trainer gives it."""

import copy
import pickle

import pytest
import torch
from support import DEVICE, Traced, index, rand
from support.pages import blocks

import meshfuse

setting = pytest.importorskip("anemoi.models.utils.compile")
mappers = pytest.importorskip("anemoi.models.layers.mapper")
processors = pytest.importorskip("anemoi.models.layers.processor")
shapes = pytest.importorskip("anemoi.models.distributed.shapes")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

GRID, MESH, WIDTH = 20, 12, 32
KINDS = {
    "GraphTransformer": {"num_heads": 2, "mlp_hidden_ratio": 2, "graph_attention_backend": "pyg"},
    "GNN": {"mlp_extra_layers": 0},
}


def edges(senders, receivers):
    """Their features and their index, which anemoi keeps sorted by receiver."""
    return rand(60, 4, grad=False), torch.stack(
        [index(senders, 60), index(receivers, 60).sort()[0]]
    )


class Forecaster(torch.nn.Module):
    """An encoder, a processor and a decoder, all checkpointed as by default."""

    def __init__(self, kind):
        super().__init__()
        common = {"num_channels": WIDTH, "num_chunks": 2, "edge_dim": 4, "layer_kernels": None}
        common |= KINDS[kind]
        self.encoder = getattr(mappers, f"{kind}ForwardMapper")(
            in_channels_src=WIDTH, in_channels_dst=3, **common
        )
        self.processor = getattr(processors, f"{kind}Processor")(num_layers=2, **common)
        self.decoder = getattr(mappers, f"{kind}BackwardMapper")(
            in_channels_src=WIDTH, in_channels_dst=WIDTH, out_channels_dst=5, **common
        )

    def forward(self, grid, mesh, up, across, down):
        both = shapes.BipartiteGraphShardInfo
        grid, mesh = self.encoder((grid, mesh), 1, both([GRID], [MESH]), *up)
        mesh = self.processor(mesh, 1, shapes.GraphShardInfo([MESH], [60]), *across)
        return self.decoder((mesh, grid), 1, both([MESH], [GRID]), *down)


def inputs():
    return rand(GRID, WIDTH), rand(MESH, 3), edges(GRID, MESH), edges(MESH, MESH), edges(MESH, GRID)


@pytest.mark.parametrize("kind", KINDS)
def test_the_recipe_fuses_the_mappers_and_the_processor(kind, monkeypatch):
    backend, real = Traced(), torch.compile

    def compile_quickly(function, **options):
        assert options.pop("backend") == "meshfuse"
        return real(function, backend=backend, **options)

    eager, arguments = Forecaster(kind).to(DEVICE), inputs()
    config = OmegaConf.create(blocks("docs/libraries.md", "yaml")[0]).model
    monkeypatch.setattr(torch, "compile", compile_quickly)
    ours = setting.mark_for_compilation(copy.deepcopy(eager), config.compile)

    def step(model):
        y = model(*arguments)
        return y, torch.autograd.grad(y.sin().sum(), [*model.parameters()], materialize_grads=True)

    step(ours)  # so that the profile has no tracing in it
    with torch.profiler.profile(record_shapes=True) as profile:
        results = step(ours)
    torch.testing.assert_close(results, step(eager), rtol=1e-4, atol=1e-4)
    # No scatter of rows runs, compiled or not. One of a vector only counts edges.
    scatters = [event for event in profile.events() if "scatter_" in event.name]
    assert any(event.name == "meshfuse::sort_index" for event in profile.events())
    assert [each.input_shapes for each in scatters if len(each.input_shapes[0]) > 1] == []
    assert bool(backend.applied.get("messages")) == (kind == "GraphTransformer")
    assert pickle.loads(pickle.dumps(ours.processor))._compiled_call_impl is None


def test_the_report_says_why_a_whole_mapper_cannot_be_compiled():
    grid, mesh, up, *_ = inputs()
    arguments = (grid, mesh), 1, shapes.BipartiteGraphShardInfo([GRID], [MESH]), *up
    report = meshfuse.explain(Forecaster("GraphTransformer").encoder.to(DEVICE), arguments)
    assert {each.uncompiled for each in report.breaks} == {"all of checkpoint"}
    assert all("khop_edges.py" in each.line for each in report.breaks)
