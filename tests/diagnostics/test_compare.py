import itertools
import math

import pytest
import torch
from support import DEVICE, FORCE, NODES, WIDTH, index, rand

import meshfuse
import meshfuse.compiler.backend
from meshfuse.diagnostics.measure import extra_bytes, relative_errors
from meshfuse.kernels.runtime.call_sites import CallSite


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("meshfuse.diagnostics.measure.SECONDS_A_ROUND", 0.0)


@pytest.fixture
def unbuilt(monkeypatch):
    """Both compilers return the function as it is, for tests of what `compare` does around them."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


class Summing(torch.nn.Linear):
    """Little for Inductor to build, and one of our kernels in backward alone."""

    def forward(self, x, senders):
        return super().forward(x)[senders]


def test_training_is_measured_against_float64_and_a_wrong_gradient_is_caught(monkeypatch):
    network, arguments = Summing(WIDTH, WIDTH, False, DEVICE), (rand(NODES, WIDTH), index())
    result = meshfuse.compare(network, arguments, options=FORCE)
    assert (result.backward, result.accurate) == (True, True)
    for measured in (result.eager, result.stock, result.meshfuse):
        assert 0 < measured.error < 1e-5
        assert measured.milliseconds > 0
        assert measured.peak_bytes > sum(tensor.nbytes for tensor in arguments)
    assert all(parameter.grad is None for parameter in network.parameters())
    assert "against float64" in str(result)

    def slightly_wrong(site, buffers, *given):
        result = right(site, buffers, *given)
        return result * 1.001 if torch.is_tensor(result) and result.is_floating_point() else result

    right = CallSite.run
    monkeypatch.setattr(CallSite, "play", lambda *_: None)
    monkeypatch.setattr(CallSite, "run", slightly_wrong)
    assert meshfuse.compare(network, arguments, options=FORCE).accurate is False


def too_large(x):
    torch.empty(1 << 60, dtype=torch.uint8, device=x.device)


@pytest.mark.parametrize(
    ("failing", "from_call"), [("stock", 0), ("stock", 2), ("eager", 0), ("eager stock", 0)]
)
def test_it_goes_on_when_the_backward_of_another_runs_out_of_memory(
    failing, from_call, monkeypatch
):
    def variant(name):
        calls = itertools.count()

        def run(x):
            y = x.sin()
            if name in failing and next(calls) >= from_call:
                y.register_hook(too_large)
            return y

        return run

    monkeypatch.setattr(torch, "compile", lambda _, backend="stock", **__: variant(backend))
    result = meshfuse.compare(variant("eager"), (rand(64),))
    assert result.meshfuse.milliseconds > 0
    assert not result.meshfuse.out_of_memory
    assert result.eager.out_of_memory == ("eager" in failing) == (result.accurate is None)
    assert result.stock.out_of_memory == ("stock" in failing) == math.isnan(result.speedup)
    assert ("because eager ran out" in result.reference) == ("eager" in failing)
    rows = str(result).splitlines()[1:4]
    assert ["out of memory" in row for row in rows] == [
        "eager" in failing,
        "stock" in failing,
        False,
    ]


def test_our_own_shortage_and_other_errors_are_raised(unbuilt):
    with pytest.raises(RuntimeError, match="memory"):
        meshfuse.compare(too_large, (rand(3),))
    with pytest.raises(RuntimeError, match="must match"):
        meshfuse.compare(lambda x: x + x[1:], (rand(3),))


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


def test_a_function_with_weights_of_its_own_is_measured_against_eager(unbuilt):
    w = rand(8, 8)
    result = meshfuse.compare(lambda x: x @ w, (rand(4, 8, grad=False),))
    assert (result.backward, result.accurate, result.eager.error) == (True, None, 0)
    assert "against eager" in result.reference


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_falls_back_on_float32_but_not_under_autocast(autocast, unbuilt):
    def fn(x):
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("too large")
        return (x @ x).float()

    with torch.autocast(DEVICE, torch.half, autocast):
        result = meshfuse.compare(fn, (rand(32, 32, dtype=torch.half, grad=False),))
    assert result.accurate is (None if autocast else True)
    assert (result.eager.error > 0) != autocast
    assert ("against eager" if autocast else "against float32") in result.reference


def test_a_random_model_gets_no_error(unbuilt):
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
