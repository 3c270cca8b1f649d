"""Whole networks, as both of PyTorch's exporters write them."""

import warnings

import pytest
import torch
from support import DEVICE, Traced, slow
from support.onnx.graphs import Counting, assert_matches
from torch import nn

from meshfuse.bench.onnx import fetch_minilm
from meshfuse.compiler.backend import compile_graph
from meshfuse.onnx import load

each_exporter = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])


class Passing(nn.Module):
    """Two steps of message passing: one sums by `scatter_add`, and one by `index_add`."""

    def __init__(self, width=32):
        super().__init__()
        self.edges, self.nodes = (
            nn.ModuleList(
                nn.Sequential(
                    nn.Linear(count * width, width),
                    nn.SiLU(),
                    nn.Linear(width, width),
                    nn.LayerNorm(width),
                )
                for _ in range(2)
            )
            for count in (3, 2)
        )

    def forward(self, x, e, senders, receivers):
        for step, (edge, node) in enumerate(zip(self.edges, self.nodes, strict=True)):
            message = edge(torch.cat([e, x[senders], x.index_select(0, receivers)], -1))
            if step == 1 and torch.compiler.is_exporting():  # the older exporter gets it wrong
                total = torch.zeros_like(x).index_add(0, receivers, message)
            else:
                index = receivers[:, None].expand_as(message)
                total = torch.zeros_like(x).scatter_add(0, index, message)
            x, e = x + node(torch.cat([x, total], -1)), e + message
        return x, e


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def passing(_whole):
    def inputs(nodes, edges):
        return torch.randn(nodes, 32), torch.randn(edges, 32), *torch.randint(nodes, (2, edges))

    return Passing(), [inputs(12, 40), inputs(7, 50)], [["nodes"]] + [["edges"]] * 3


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = pytest.importorskip("torch_geometric.nn").GATv2Conv(
            16, 8, heads=2, add_self_loops=False
        )

    def forward(self, x, edges):
        return self.layer(x, edges)


def attending(_whole):
    calls = [(torch.randn(n, 16), torch.randint(n, (2, e))) for n, e in ((12, 40), (7, 30))]
    return Attending(), calls, [["nodes"], [None, "edges"]]


def sentences(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(100, (batch, length)), mask.long(), torch.randint(2, (batch, length))


def bert(whole):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 1, "vocab_size": 100}
    model = transformers.BertModel(transformers.BertConfig(**({} if whole else small)))
    return Hidden(model), [sentences(3, 20), sentences(5, 9)], [["batch", "length"]] * 3


def resnet(whole):
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}  # ResNet-18's
    small = {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8}
    config = transformers.ResNetConfig(
        layer_type="basic", num_labels=10, **(sizes if whole else small)
    )
    side = 224 if whole else 20
    images = [(torch.randn(batch, 3, side, side),) for batch in (2, 4)]
    return Hidden(transformers.ResNetForImageClassification(config)), images, [["batch"]]


def exported(network, folder, *, whole=False, dynamo=False):
    """The file, and two calls of different sizes."""
    (model, calls, axes), path = network(whole), folder / "model.onnx"
    with torch.no_grad():  # so that no bias is zero, and no statistic one
        for tensor in model.state_dict().values():
            tensor += (
                torch.rand_like(tensor) / 10
                if tensor.ndim == 1 and tensor.is_floating_point()
                else 0
            )
    names = [f"input_{position}" for position in range(len(axes))]
    axes = [{axis: name for axis, name in enumerate(free) if name} for free in axes]
    if dynamo:
        shapes = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes)
        how = {"dynamic_shapes": (shapes,) if isinstance(model, Hidden) else shapes}
    else:
        how = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), calls[0], path, input_names=names, dynamo=dynamo, verbose=False, **how
        )
    return path, calls


def assert_one_graph_through(backend, path, calls):
    model, graphs = load(path).to(DEVICE), Counting(backend)
    compiled = torch.compile(model, backend=graphs, fullgraph=True, dynamic=True)
    for inputs in ([x.to(DEVICE) for x in call] for call in calls):
        assert_matches(model, path, inputs, 1e-4)
        assert_matches(compiled, path, inputs, 1e-4)
    assert len(graphs.graphs) == 1


@pytest.fixture(autouse=True)
def convolutions_in_full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@each_exporter
def test_message_passing_reaches_the_fused_operators(tmp_path, dynamo):
    assert_one_graph_through(backend := Traced(), *exported(passing, tmp_path, dynamo=dynamo))
    assert [d.reason for d in backend.record.applied].count("taken into the norm before it") == 2
    assert backend.applied["split_linear"] == backend.applied["segment_sum"] == 2
    assert backend.applied["norm"] == backend.applied["affine"] == 4


@each_exporter
def test_graph_attention_reaches_messages(tmp_path, dynamo):
    assert_one_graph_through(backend := Traced(), *exported(attending, tmp_path, dynamo=dynamo))
    [fused] = [d.reason for d in backend.record.applied if d.rule == "messages"]
    assert "3 reductions" in fused  # the softmax's maximum and sum, and the weighted sum
    assert not backend.calls("scatter_reduce") + backend.calls("index_put")


@each_exporter
def test_bert_reaches_the_fused_operators(tmp_path, dynamo):
    assert_one_graph_through(backend := Traced(), *exported(bert, tmp_path, dynamo=dynamo))
    assert "merged 3 linears of one input" in str(backend.report)
    assert "fused 2 linears" in str(backend.report)
    assert backend.applied["norm"] == 3
    assert backend.applied["attention"] == 1
    assert not backend.calls("bmm")


def test_a_residual_network(tmp_path):
    assert_one_graph_through(Traced(), *exported(resnet, tmp_path))


@slow
@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("network", [passing, attending, bert, resnet])
def test_at_full_size_through_inductor(tmp_path, network, dynamo):
    assert_one_graph_through(compile_graph, *exported(network, tmp_path, whole=True, dynamo=dynamo))


@slow
@pytest.mark.usefixtures("plain_cpu")
def test_minilm():
    assert_one_graph_through(compile_graph, fetch_minilm(), [sentences(3, 20), sentences(2, 128)])
