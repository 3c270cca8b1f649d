import pytest
import torch
from support import DEVICE, FORCE, ahead_of_time, assert_same, compile_for_real, index, rand

from meshfuse import batched, internals
from meshfuse.compiler.backend import compile_graph
from meshfuse.kernels import joins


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


def weighted(table, *faces):
    calls = [(table, *faces[at : at + 3]) for at in range(0, len(faces), 3)]
    return batched(lambda t, i, x, w: (t[i] * x * w).sum(0), (None, 0, 1, 0))(calls)


def test_several_joins_are_one_launch_wherever_their_pieces_are(counts, monkeypatch):
    def faces(rows):  # views, so that most are misaligned
        x, w = rand(1 + 3 * rows, grad=False).double(), rand(1 + rows, grad=False)
        return index(9, 1 + rows)[1:], x[1:].view(3, rows), w[1:]

    calls, launch = [], joins.Joins._launch
    monkeypatch.setattr(joins.Joins, "_launch", lambda *given: calls.append(1) or launch(*given))
    monkeypatch.setattr(joins, "BLOCK", 16)
    compiled = torch.compile(weighted, backend=compile_graph, options=FORCE)
    for _ in range(3):
        arguments = [rand(9, grad=False), *(t for rows in (4, 21, 2, 7) for t in faces(rows))]
        for _ in range(2):  # the same memory with other values
            torch.testing.assert_close(compiled(*arguments), weighted(*arguments))
            arguments[2].add_(1)
    assert counts == [4]
    assert calls
