"""The networks of the suite, at their small size."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE

pytest.importorskip("torch_geometric")

from meshfuse.bench.job import Job
from meshfuse.bench.networks import attention, suite, widths
from meshfuse.bench.networks.parts import local_graph
from meshfuse.diagnostics.calling import tensors_of

SMALL = {n.name: replace(n, device=DEVICE, small=True) for n in suite.NETWORKS}
VARIANTS = {n.name: replace(n, device=DEVICE, small=True) for n in widths.VARIANTS}


@pytest.mark.parametrize("name", SMALL | VARIANTS)
def test_a_network_is_one_graph_and_trains_all_its_parameters(name):
    network = (SMALL | VARIANTS)[name]
    model, arguments = network.build()
    assert all(map(torch.equal, arguments, network.build()[1]))
    with network.modes():
        outputs = tensors_of(torch.compile(model, backend="eager", fullgraph=True)(*arguments))
        casting = torch.is_autocast_enabled(DEVICE)
        is_tf32 = torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest"
    is_half = next(model.parameters()).dtype == torch.bfloat16
    precisions = {"autocast": casting, "TF32": is_tf32, "bfloat16": is_half}
    assert [kind for kind, holds in precisions.items() if holds] == [network.precision]
    trained = [t for t in (*model.parameters(), *arguments) if t.requires_grad]
    grads = torch.autograd.grad(outputs, trained, [*map(torch.randn_like, outputs)])
    assert all(tensor.isfinite().all() for tensor in (*outputs, *grads))


def test_all_networks_train_and_three_also_infer():
    names = [case.name for case in suite.steps()]
    inferring = ["attention_mesh", "attention_decoder", "meshgraphnet_half"]
    assert [n.removesuffix(", training") for n in names if "training" in n] == list(SMALL)
    assert [n.removesuffix(", inference") for n in names if "inference" in n] == inferring


@pytest.mark.parametrize("training", [True, False])
def test_a_case_is_checked_in_its_mode(training, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    result = replace(SMALL["attention_decoder"], training=training).measure(Job())
    assert (result.accurate, result.figures["backward"]) == (True, training)
    assert 1e-4 < result.figures["meshfuse"]["error"] < 0.1


def test_a_local_graph_is_sorted_local_and_reaches_every_receiver():
    senders, receivers = local_graph(1000, 100, 400, "cpu", reach=20)
    assert receivers.unique_consecutive().tolist() == list(range(100))
    distance = ((senders - 10 * receivers + 500) % 1000 - 500).abs()
    assert (distance.min(), distance.max()) == (1, 20)


def test_anemoi_gets_the_same_attention_with_its_graph_compressed(monkeypatch):
    def attend(q, k, v, e, by_receiver, by_sender):
        """What the kernels compute, a receiver at a time."""
        (senders, starts), (sender_starts, edges, receivers) = by_receiver, by_sender
        assert torch.equal(senders[edges], torch.repeat_interleave(sender_starts.diff()))
        assert torch.equal(receivers, torch.repeat_interleave(starts.diff()))
        rows = []
        for query, start, end in zip(q, starts, starts[1:], strict=False):
            keys, values = (nodes[senders[start:end]] + e[start:end] for nodes in (k, v))
            weights = ((query * keys).sum(-1, keepdim=True) / q.shape[-1] ** 0.5).softmax(0)
            rows.append((weights * values).sum(0))
        return torch.stack(rows)

    kernels = SimpleNamespace(graph_transformer_attention_conv=attend)
    monkeypatch.setitem(sys.modules, "anemoi.models.triton.gt", kernels)
    model, given = SMALL["attention_decoder"].build()
    arguments = [t.double() if t.is_floating_point() else t for t in given]
    peer = attention.anemoi_peer(model.double(), arguments)["anemoi"]
    torch.testing.assert_close(peer(*arguments), model(*arguments))


def test_there_is_no_peer_without_anemoi(monkeypatch):
    monkeypatch.setitem(sys.modules, "anemoi.models.triton.gt", None)
    assert attention.anemoi_peer(*SMALL["attention_mesh"].build()) == {}
