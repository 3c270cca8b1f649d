"""Equal calls are merged after autograd, but what the program gets must stay apart."""

import pytest
import torch
import torch.nn.functional as F
from support import WIDTH, check, compile_for_real, rand


def norm(x):
    return F.layer_norm(x, (WIDTH,))


SHAPES = [(6, WIDTH), (2, 6, WIDTH)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_one_result_leaves_its_equals(shape, dynamic):
    x = rand(*shape)
    results = compile_for_real(lambda x: (norm(x), norm(x), norm(x)), dynamic=dynamic)(x)
    for step, result in enumerate(results):
        result.detach().add_(step)
    torch.testing.assert_close(results, tuple(norm(x) + step for step in range(3)))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_write_to_a_result_leaves_what_backward_keeps(shape):
    def gradient(run):
        returned, read = run(x)
        returned.detach().zero_()
        return torch.autograd.grad(read.sum(), x)

    def fn(x):
        return norm(x), norm(x).sin()

    x = rand(*shape)
    torch.testing.assert_close(gradient(compile_for_real(fn)), gradient(fn))


@pytest.mark.parametrize("grad", [False, True])
def test_clones_of_equal_results(grad):
    x = rand(2, 6, WIDTH, grad=grad)
    first, second = compile_for_real(lambda x: (norm(x).clone(), norm(x).clone()))(x)
    first.detach().zero_()
    torch.testing.assert_close(second, norm(x))


def test_a_result_and_its_view_are_not_copied():
    def fn(x):
        return (y := norm(x)), y.view(-1)

    backend = check(fn, (rand(6, WIDTH),))
    assert backend.calls("norm_forward")
    assert not backend.calls("clone")
