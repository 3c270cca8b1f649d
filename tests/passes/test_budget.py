"""`activation_memory_budget`: less memory as it falls, and the same results."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, check, compile_for_real, evaluate, graph, rand
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from meshfuse.bench.models import Interaction, Isomorphism, Processor
from meshfuse.diagnostics.measure import extra_bytes


def budget(share):
    torch.compiler.reset()
    return config.patch(activation_memory_budget=share)


def peaks(model, x, shares):
    """Of a training step that Inductor builds, since it frees each tensor as early as it can."""
    found = []
    for share in shares:
        with budget(share):
            step = lambda: torch.autograd.grad(model(x), [*model.parameters()], x)  # noqa: E731
            step()
        found.append(extra_bytes(step, x.device))
    return found


def layers(count):
    parts = (torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()) for _ in range(count))
    return torch.nn.Sequential(*parts).to(DEVICE)


def test_a_lower_budget_never_has_a_higher_peak(plain_cpu):
    model = torch.compile(layers(12), backend="meshfuse")
    whole, half, least = peaks(model, rand(512, 16, grad=False), (1, 0.5, 0))
    assert least <= half < 0.8 * whole


def test_parts_that_are_compiled_alone_save_less(plain_cpu):
    parts = (torch.compile(layers(3), backend="meshfuse") for _ in range(6))
    model = torch.nn.Sequential(layers(1), *parts)
    whole, least = peaks(model, rand(512, 16, grad=False), (1, 0))
    assert least < 0.6 * whole


def test_nothing_is_computed_again_if_the_peak_cannot_fall():
    """Backward ends by adding all layers' gradients of the edges, which are then all in memory."""
    with budget(0):
        backend = check(Processor(32, 3, Isomorphism).to(DEVICE), graph(edges=200))
    assert not any("matmul_forward" in str(node.target) for node in backend.graphs[1].graph.nodes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_results_are_eagers(dynamic):
    with budget(0):
        backend = check(Processor(32, 2, Interaction).to(DEVICE), graph(), dynamic=dynamic)
    assert any("matmul_forward" in str(node.target) for node in backend.graphs[1].graph.nodes)


def block(x, w):
    x = x + F.scaled_dot_product_attention(*[F.linear(x, w)[None, None]] * 3)[0, 0]
    return F.linear(F.gelu(F.linear(x, w)), w)


def overwrites(x, w, state):
    hidden = F.linear(F.linear(x + state, w).sin(), w).sin()
    state.add_(1)
    return F.linear(hidden, w)


def checkpointed(x, w, state):
    return block(checkpoint(block, x * state, w, use_reentrant=False), w)


@pytest.mark.parametrize("fn", [overwrites, checkpointed, lambda x, w, state: x + 1])
def test_other_programs(fn):
    with budget(0):
        check(fn, [rand(50, 16), rand(16, 16, scale=0.2), rand(50, 16, grad=False)], eps=1e-6)


def test_dropout_keeps_its_mask():
    def fn(x):
        return F.dropout(x.exp(), 0.5).sin()

    with budget(0):
        [out], _, [grad] = evaluate(fn, [rand(50, 16)], compile_for_real)
    assert 0.3 < (out == 0).float().mean() < 0.7
    assert not grad[out == 0].any()
