import pytest
import torch
from support import DEVICE, FORCE, ahead_of_time, assert_same, compile_for_real, rand

from meshfuse import batched, internals
from meshfuse.compiler.backend import compile_graph


@pytest.fixture
def counts(monkeypatch):
    """How many tensors each graph takes. It is then traced, and run without generating code."""
    found = []

    def compile_quickly(module, inputs, *_):
        found.append(sum(isinstance(value, torch.Tensor) for value in inputs))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr(internals, "compile_with_inductor", compile_quickly)
    return found


def fluxes(w, *xs):
    return [(x.sin() * w).exp() for x in xs], xs[1] + 1


def writing(w, *xs):
    xs[0].add_(1)
    return batched(lambda x: x.sin() * w)([(x,) for x in xs])


@pytest.mark.parametrize(
    ("fn", "grad", "dynamic", "inputs"),
    [
        (fluxes, False, False, 3),
        (fluxes, True, False, 5),
        (fluxes, False, True, 5),
        (writing, False, False, 5),
    ],
)
def test_only_fixed_inputs_are_joined_outside(counts, fn, grad, dynamic, inputs):
    xs = [rand(3, rows, grad=False).T.requires_grad_(grad) for rows in (4, 5, 6, 7)]
    settings = {"backend": compile_graph, "options": FORCE, "dynamic": dynamic}
    assert_same(fn, (rand(3), *xs), lambda fn: torch.compile(fn, **settings))
    assert counts == [inputs]


def test_it_can_be_disabled(counts):
    arguments = rand(3), *(rand(rows, 3, grad=False) for rows in (4, 5, 6, 7))
    settings = {"backend": compile_graph, "options": FORCE | {"meshfuse.disable": ["prologue"]}}
    assert_same(fluxes, arguments, lambda fn: torch.compile(fn, **settings))
    assert counts == [5]


def test_autocast_leaves_the_join_alone_and_dynamo_keeps_its_graph(counts):
    def backend(module, inputs):
        compiled = compile_graph(module, inputs, options=FORCE)
        assert len(module.graph.find_nodes(op="placeholder")) == len(inputs)
        return compiled

    arguments = [rand(*shape, 3, dtype=torch.half, grad=False) for shape in ((), (4,), (5,), (6,))]
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = torch.compile(fluxes, backend=backend)(*arguments)
        torch.testing.assert_close(ours, fluxes(*arguments), rtol=2e-3, atol=2e-3)
    assert counts == [3]


@ahead_of_time
def test_a_graph_that_is_compiled_ahead_of_time_keeps_its_joins():
    xs = [rand(rows, 3, grad=False) for rows in (4, 5, 6, 7)]
    arguments = rand(3, grad=False), *xs
    compiled = compile_for_real(fluxes, fullgraph=True).aot_compile((arguments, {}))
    torch.testing.assert_close(compiled(*arguments), fluxes(*arguments))
