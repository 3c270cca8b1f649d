"""Training under hooks on saved tensors."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import Traced, assert_same, compile_for_real, evaluate, graph, rand
from support.networks import Network
from torch._dynamo import compiled_autograd
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def offloaded():
    return save_on_cpu(pin_memory=True)  # hands back every tensor contiguous


def test_blocks_of_a_weight_may_be_offloaded():
    assert_same(Network(), graph(), compile_for_real, context=offloaded)


def test_hooks_may_come_after_the_compilation():
    network, inputs, packed = compile_for_real(Network()), graph(), []

    def pack(tensor):
        packed.append(tensor.detach().contiguous())
        return len(packed) - 1

    def gradients():
        loss = sum(part.square().sum() for part in network(*inputs))
        return torch.autograd.grad(loss, list(network.parameters()))

    plain = gradients()
    hooks = saved_tensors_hooks(pack, packed.__getitem__)
    with torch.compiler.set_stance("fail_on_recompile"), hooks:
        hooked = gradients()
    assert packed
    torch.testing.assert_close(hooked, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:1].expand(5, 8), lambda x: x.flatten().unfold(0, 8, 4)],
    ids=["expanded", "overlapping"],
)
def test_a_saved_tensor_whose_elements_share_memory(view):
    def run(compiler):
        return lambda x: compiler(torch.sin)(view(x))

    inputs = [rand(5, 8)]
    ours = evaluate(run(compile_for_real), inputs, context=offloaded)
    torch.testing.assert_close(ours, evaluate(run(lambda fn: fn), inputs))


def test_a_checkpoint_around_the_compiled_model():
    def checkpointed(network):
        return lambda *inputs: checkpoint(compile_for_real(network), *inputs, use_reentrant=False)

    assert_same(Network(), graph(), checkpointed)


def test_hooks_that_are_graphs_apply_as_with_the_stock_compiler():
    hooks = [torch.fx.symbolic_trace(hook) for hook in (lambda x: x * 2, lambda x: x * 1)]

    def gradients(compiler, context):
        # No rule takes these calls: the hooks would show that it saves other tensors.
        return evaluate(lambda x: x.cumsum(0).sin(), [x], compiler, context=context)[2]

    x, hooked = rand(5, 8), partial(saved_tensors_hooks, *hooks)
    ours = gradients(compile_for_real, hooked)
    torch.testing.assert_close(ours, gradients(torch.compile, hooked))
    assert not torch.allclose(*ours, *gradients(None, nullcontext))


def test_backward_may_be_called_from_a_compiled_function():
    network, inputs = compile_for_real(Network()), graph()
    with offloaded():
        loss = sum(part.sum() for part in network(*inputs))
    backend = Traced()
    torch.compile(lambda loss: loss.backward(), backend=backend)(loss)
    assert inputs[0].grad is not None
    assert not backend.graphs


def test_compiled_autograd_takes_the_hooks_in():
    x = rand(5, 8)
    with saved_tensors_hooks(torch.clone, torch.clone):
        loss = compile_for_real(torch.sin)(x).sum()
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos())
