"""Tensors with the negative bit, as inputs and as gradients."""

from functools import partial

import pytest
import torch
from support import ahead_of_time, compile_for_real, evaluate, rand
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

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
    compiler = partial(compile_for_real, fullgraph=True)
    ours = evaluate(partial(program, compiler), inputs)
    torch.testing.assert_close(ours, evaluate(partial(program, lambda fn: fn), inputs))


def test_an_input_may_gain_the_bit_after_the_compilation(caplog):
    def program(compiler, x, w):
        compiled, plain = compiler(layer), torch.complex(x, x).imag  # with the same strides
        return compiled(plain, w), compiled(negated(x), w), compiled(plain, w)

    assert_as_eager(program, rand(5, 8), rand(5, 8))
    assert caplog.text.count("runs eagerly") == 1


def test_a_write_to_such_an_input_reaches_it():
    def program(compiler, x):
        view = negated(x)
        compiler(lambda x: x.add_(1).mul_(2))(view)
        return view.resolve_neg()

    assert_as_eager(program, rand(5, 8, grad=False))


@pytest.mark.parametrize("part", [torch.Tensor.detach, lambda x: x], ids=["detached", "views"])
def test_such_an_input_may_share_memory_with_one_that_is_written_to(part):
    def program(compiler, x):
        z = torch.complex(x, x.cos()).conj()
        return compiler(lambda real, imag: real.mul_(2) + imag)(part(z.real), part(z.imag))

    assert_as_eager(program, rand(5, 8, grad=False))


def test_such_an_input_may_be_viewed_and_multiplied():
    def program(compiler, x, w):
        return compiler(lambda x, w: (x.T[1:], x @ w.T, -x, x.clone()))(negated(x), w)

    assert_as_eager(program, rand(5, 8), rand(5, 8))


def test_a_checkpoint_beside_such_an_input_draws_the_same_numbers_again():
    def dropped(x, w):
        return checkpoint(lambda: torch.dropout(x * w, 0.5, True), use_reentrant=False)

    x, w = negated(rand(64, grad=False)), rand(64)
    y = compile_for_real(dropped, fullgraph=True)(x, w)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), w), (2 * x * (y != 0),))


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


@pytest.mark.parametrize(
    "result",
    [
        lambda x: x.sin()[:, 0],
        lambda x: x.sin()[:, ::2],
        lambda x: x.sin().sum(0).sum(0, keepdim=True).squeeze_(),
        lambda x: x.sin().flatten()[x.flatten() == x.max()] * 2,
    ],
    ids=["column", "gaps", "reshaped in place", "size from data"],
)
def test_other_results_whose_gradient_is_not_copied(result):
    def program(compiler, x):
        return negating_the_gradient(compiler(result)(x))

    assert_as_eager(program, rand(5, 2))


def test_an_input_that_is_added_to():
    def program(compiler, x):
        def add(total, x):
            total.add_(x.sin().sum())

        compiler(add)(total := x.new_zeros(()), x)
        return negating_the_gradient(total)

    assert_as_eager(program, rand(5, 8))


def test_an_input_is_hooked_once_however_often_it_is_passed():
    scale, x, compiled = rand(1).exp(), rand(5, 8), compile_for_real(layer)
    for _ in range(3):
        compiled(x, scale)
    assert len(scale.grad_fn.register_prehook(lambda _: None).hooks_dict_ref()) == 2


def test_a_dense_result_gets_no_hook():
    assert not compile_for_real(layer, dynamic=True)(rand(5, 8), rand(8)).grad_fn.metadata


def loss(x):
    return x.sin().sum()


def test_compiled_autograd_takes_the_hook_in():
    x = rand(5, 8)
    result = compile_for_real(loss)(x)
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        result.backward()
    torch.testing.assert_close(x.grad, x.cos())


@pytest.mark.gpu
def test_a_loss_in_cuda_graphs():
    counters.clear()
    compiled = torch.compile(loss, backend="meshfuse", mode="reduce-overhead")
    for step in range(6):  # warm up, record and replay, with and without the bit
        x, scale = rand(5, 8), rand(1, grad=False)[0]
        gradient = negated(scale) if step % 2 else scale
        torch.testing.assert_close(
            torch.autograd.grad(compiled(x), x, gradient), (gradient * x.cos(),)
        )
    assert not counters["inductor"]["cudagraph_skips"]


@ahead_of_time
def test_a_loss_is_compiled_ahead_of_time():
    x = rand(5, 8)
    compiled = compile_for_real(loss, fullgraph=True).aot_compile(((x,), {}))
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), (x.cos(),))
