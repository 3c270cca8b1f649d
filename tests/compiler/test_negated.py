"""Tensors with the negative bit, as inputs and as gradients."""

import pytest
import torch
from support import ahead_of_time, compile_for_real, evaluate, rand
from torch._dynamo import compiled_autograd

import meshfuse


def negated(x):
    """-x, stored as x."""
    view = torch.complex(torch.zeros_like(x), x).conj().imag
    assert view.is_neg()
    return view


def negating_the_gradient(y):
    return torch.view_as_real(torch.complex(torch.ones_like(y), y).conj() * (1 + 2j))


def layer(x, w):
    return (x * w + 1).sin()


def assert_as_eager(program, *inputs):
    """`program` takes a function that compiles a part of it, and then the inputs."""
    ours = evaluate(lambda *given: program(compile_for_real, *given), inputs)
    torch.testing.assert_close(ours, evaluate(lambda *given: program(lambda f: f, *given), inputs))


def test_an_input_may_gain_the_bit_after_the_compilation():
    def program(compiler, x, w):
        compiled, plain = compiler(layer), torch.complex(x, x).imag  # with the same strides
        return compiled(plain, w), compiled(negated(x), w), compiled(plain, w)

    assert_as_eager(program, rand(5, 8), rand(5, 8))


def test_a_write_to_such_an_input_reaches_it():
    def program(compiler, x):
        view = negated(x)
        compiler(lambda x: x.add_(1).mul_(2))(view)
        return view.resolve_neg()

    assert_as_eager(program, rand(5, 8, grad=False))


def test_the_report_says_that_the_graph_runs_eagerly():
    x, w = rand(5, 8, grad=False), rand(5, 8)
    (decision,) = meshfuse.explain(layer, (negated(x), w)).declined
    assert decision.rule == "any"
    assert "runs eagerly, because an input has the negative bit" in decision.reason
    assert not meshfuse.explain(layer, (negated(x).resolve_neg(), w)).declined


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (2,), (4, 1), (2, 4)], ids=str)
def test_a_gradient_with_the_bit(shape):
    def results(x, w):
        y = layer(x, w)
        return y.cos(), y.sum(-1), y.sum(-1).exp().flatten()[:1]  # the last gets no gradient

    def program(compiler, x, w):
        first, second, _ = compiler(results)(x, w)
        return first, negating_the_gradient(second)

    assert_as_eager(program, rand(*shape, 8), rand(8))


def loss(x):
    return x.sin().sum()


def test_compiled_autograd_takes_the_hook_in():
    x = rand(5, 8)
    result = compile_for_real(loss)(x)
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        result.backward()
    torch.testing.assert_close(x.grad, x.cos())


@ahead_of_time
def test_a_loss_is_compiled_ahead_of_time():
    x = rand(5, 8)
    compiled = compile_for_real(loss, fullgraph=True).aot_compile(((x,), {}))
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), (x.cos(),))
