import math

import pytest
import torch
from support import DEVICE, FORCE, graph, rand
from support.networks import Network

import meshfuse
import meshfuse.compiler.backend
from meshfuse.diagnostics.measure import extra_bytes, relative_errors


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("meshfuse.diagnostics.measure.SECONDS_A_ROUND", 0.0)


def test_training_is_measured_against_float64():
    network, arguments = Network(), graph()
    result = meshfuse.compare(network, arguments, options=FORCE)
    assert (result.backward, result.accurate) == (True, True)
    for measured in (result.eager, result.stock, result.meshfuse):
        assert 0 < measured.error < 1e-5
        assert measured.milliseconds > 0
        assert measured.peak_bytes > sum(tensor.nbytes for tensor in arguments)
    assert all(parameter.grad is None for parameter in network.parameters())
    assert "against float64" in str(result)


def test_a_graph_of_pytorch_geometric_is_widened_and_left_as_it_was(monkeypatch):
    data = pytest.importorskip("torch_geometric.data").Data(x=rand(5, 4), sides=(5, 4), num_nodes=5)
    features = data.x

    class Assigning(torch.nn.Linear):
        def forward(self, data):
            assert data.sides == (5, 4)
            data.x = super().forward(data.x)
            return data

    model = Assigning(4, 4, device=DEVICE)
    meshfuse.explain(model, (data,))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    result = meshfuse.compare(model, (), {"data": data})
    assert (result.backward, result.accurate) == (True, True)
    assert data.x is features


def test_a_cache_of_transformers_is_refused():
    cache = pytest.importorskip("transformers").DynamicCache()
    with pytest.raises(TypeError, match="have fn make or copy it"):
        meshfuse.compare(lambda cache: rand(3), (), {"cache": cache})


def test_a_wrong_gradient_is_caught(monkeypatch):
    operator = torch.ops.meshfuse.sum_segments.default
    right = operator.directly
    monkeypatch.setattr(operator, "directly", lambda *arguments: right(*arguments) * 1.001)
    assert meshfuse.compare(Network(), graph(), options=FORCE).accurate is False


def test_a_function_with_weights_of_its_own_is_measured_against_eager():
    w = rand(8, 8)
    result = meshfuse.compare(lambda x: x @ w, (rand(4, 8, grad=False),))
    assert (result.backward, result.accurate, result.eager.error) == (True, None, 0)
    assert "against eager" in result.reference


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_falls_back_on_float32_but_not_under_autocast(autocast):
    def fn(x):
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("too large")
        return (x @ x).float()

    with torch.autocast(DEVICE, torch.half, autocast):
        result = meshfuse.compare(fn, (rand(32, 32, dtype=torch.half, grad=False),))
    assert result.accurate is (None if autocast else True)
    assert (result.eager.error > 0) != autocast
    assert ("against eager" if autocast else "against float32") in result.reference


def test_a_random_model_gets_no_error():
    result = meshfuse.compare(torch.nn.Dropout(), (rand(64, grad=False),))
    assert (result.backward, result.accurate, result.meshfuse.error) == (False, None, None)


def test_peak_memory_is_the_most_held_at_once():
    def step():
        first, second = (torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE) for _ in "ab")
        del first, second
        torch.empty(1 << 19, dtype=torch.uint8, device=DEVICE)

    assert extra_bytes(step, torch.device(DEVICE)) == 2 << 20


def test_errors_of_zeros_infinities_and_nan():
    ones = torch.ones(1024)
    masked = ones.clone().index_fill_(0, torch.tensor([0]), -math.inf)
    pairs = [(ones * 1.5, ones), (ones, ones * 0), (masked, masked), (ones * math.nan, ones)]
    assert relative_errors(*zip(*pairs, strict=True)) == [0.5, 32.0, 0.0, math.inf]
