"""A write between forward and backward is an error, and never a wrong gradient."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, EDGES, NODES, WIDTH, check, compile_for_real, index, rand, weight


def linear(x, w):
    return F.linear(x, w)


def split(x, e, edges, w):
    return F.linear(torch.cat([e, x[edges[0]]], -1), w).sin()


def messages():
    edges = torch.stack([index(), index()])
    return rand(NODES, WIDTH), rand(EDGES, WIDTH), edges, weight(WIDTH, 2 * WIDTH)


# A function, its arguments, and which of them is written.
CASES = {
    "a batched linear": lambda: (linear, (rand(2, 6, WIDTH), weight(WIDTH, WIDTH)), 0),
    "a batched norm": lambda: (lambda x: F.layer_norm(x, (WIDTH,)), (rand(2, 6, WIDTH),), 0),
    "a norm of a slice": lambda: (
        lambda x: F.layer_norm(x[1:].view(-1, WIDTH).float(), (WIDTH,)),
        (rand(3, 6, WIDTH),),
        0,
    ),
    "a split weight": lambda: (split, messages(), 3),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_write_to_an_input_of_which_a_view_is_kept(name, dynamic):
    fn, arguments, written = CASES[name]()
    compiled = compile_for_real(fn, dynamic=dynamic)
    leaves = [argument for argument in arguments if argument.requires_grad]
    ours, eager = (torch.autograd.grad(f(*arguments).sin().sum(), leaves) for f in (compiled, fn))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    for run in (fn, compiled):
        result = run(*arguments)
        arguments[written].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_an_input_that_starts_inside_its_memory():
    x, w = rand(3, 6, WIDTH), weight(WIDTH, WIDTH)
    compiled = compile_for_real(linear)
    ours, eager = (torch.autograd.grad(f(x[1:], w).sin().sum(), w) for f in (compiled, F.linear))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("copy", [torch.clone, lambda x: torch.cat([x])], ids=["clone", "cat"])
def test_the_programs_own_copy_protects_it(copy):
    def fn(x, w):
        return F.linear(copy(x), w)

    def gradient(run):
        result = run(given := x.clone(), w)
        given.zero_()
        return torch.autograd.grad(result.sin().sum(), w)

    x, w = rand(2, 6, WIDTH, grad=False), weight(WIDTH, WIDTH)
    torch.testing.assert_close(gradient(compile_for_real(fn)), gradient(fn), rtol=1e-4, atol=1e-4)


def test_a_conjugate_that_is_kept():
    def fn(x, w):
        return x * w

    pair = [torch.randn(6, 8, dtype=torch.complex64, requires_grad=True) for _ in range(2)]
    ours, eager = (torch.autograd.grad(f(*pair), pair, pair[0]) for f in (compile_for_real(fn), fn))
    torch.testing.assert_close(ours, eager)


def test_inputs_that_are_kept_whole_cost_no_call():
    layer = torch.nn.Linear(WIDTH, WIDTH, device=DEVICE)
    assert not check(layer, (rand(6, WIDTH),)).calls("tracked_view")
