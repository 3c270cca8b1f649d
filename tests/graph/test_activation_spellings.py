import math

import pytest
import torch
from support import Traced, check, rand, weight

SLOPE = math.sqrt(2 / math.pi)


def through(activation, dtype=torch.float32):
    def fn(x, w, b):
        return activation(x @ w.T + b)

    return check(
        fn, (rand(40, 32, dtype=dtype), weight(32, 32, dtype=dtype), rand(32, dtype=dtype))
    )


def fused_activations(backend):
    calls = backend.rewritten[-1].graph.nodes
    return [name for node in calls if "mlp" in str(node.target) for name in node.args[3]]


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (lambda x: x * x.sigmoid(), "silu"),
        (lambda x: x * (torch.erf(x / 1.4142135381698608) + 1) * 0.5, "gelu"),
        (lambda x: (0.5 * x) * (1 + (x * math.sqrt(0.5)).erf()), "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x**3))), "gelu_tanh"),
        (lambda x: x / 2 * (1 + (x * SLOPE * (1 + 0.044715 * x * x)).tanh()), "gelu_tanh"),
    ],
)
@pytest.mark.usefixtures("separate_layers")
def test_spellings(activation, name):
    assert fused_activations(through(activation, torch.float16)) == [name]


class Tunable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.pi, self.cubic = torch.nn.Linear(32, 32), math.pi, 0.044715

    def forward(self, x):
        x = self.linear(x)
        gate = torch.tanh(math.sqrt(2 / self.pi) * (x + self.cubic * x**3))
        return 0.5 * x * (1 + gate) * self.cubic  # a second reader keeps it a variable


def test_a_constant_that_is_a_variable_under_dynamic_shapes():
    x, backend = rand(40, 32), Traced()
    model = Tunable().to(x.device)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    torch.testing.assert_close(compiled(x), model(x))
    assert fused_activations(backend) == ["gelu_tanh"]
    model.cubic = 0.5
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.usefixtures("separate_layers")
def test_constants_that_were_rounded_to_the_dtype():
    def gelu(x):
        return x * (torch.erf(x / 1.4140625) + 1) * 0.5

    assert fused_activations(through(gelu, torch.float16)) == ["gelu"]
    assert not fused_activations(through(gelu))


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: x * (1.702 * x).sigmoid(),
        lambda x: x * (torch.erf(x / math.sqrt(2)) + 1),
        lambda x: x * (gate := x.sigmoid()) + gate.cos(),
        lambda x: x * x.sigmoid() + x.cos(),
    ],
    ids=["another slope", "no half", "the gate is read", "the input is read"],
)
def test_near_misses(activation):
    assert not fused_activations(through(activation))
