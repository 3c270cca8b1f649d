"""Autograd takes a gradient as a leaf's `.grad`, so no two may share their elements."""

import pytest
import torch
import torch.nn.functional as F
from support import EDGES, WIDTH, check, compile_for_real, index, rand, weight
from torch.testing._internal.two_tensor import TwoTensor


def batch(*leading):
    return rand(*leading, 6, WIDTH)


def many_parts(*flat):
    parts = zip(flat[::3], flat[1::3], flat[2::3], strict=True)
    return torch.cat([(x * (p + q)).sin().cos().tanh().exp() for x, p, q in parts])


def part(rows):
    return rand(rows, WIDTH), rand(WIDTH), rand(WIDTH)


CASES = {
    "a norm of a sum": lambda: (
        lambda x, y: F.layer_norm(x + y, (WIDTH,)),
        (batch(2), batch(2)),
    ),
    "two addends": lambda: (
        lambda x, w, y, z: (F.linear(x, w) + y + z).relu(),
        (batch(2), weight(WIDTH, WIDTH), batch(2), batch(2)),
    ),
    "a second bias": lambda: (
        lambda x, w, b, c: (F.linear(x, w, b) + c).relu(),
        (batch(), weight(WIDTH, WIDTH), rand(WIDTH), rand(1, WIDTH)),
    ),
    "a gathered sum": lambda: (
        lambda x, y, w, i: F.linear((x + y)[:, i], w),
        (batch(2), batch(2), weight(WIDTH, WIDTH), index(6, EDGES)),
    ),
    "a linear of a sum": lambda: (
        lambda x, y, w: F.linear(x + y, w),
        (batch(2), batch(2), weight(WIDTH, WIDTH)),
    ),
    "casts there and back": lambda: (
        lambda x, y, w: F.linear(x.double().float() + y.double().float(), w.float()),
        (batch(2), batch(2), weight(WIDTH, WIDTH)),
    ),
    "a norm after casts": lambda: (
        lambda x, y: F.layer_norm((x + y).double().float(), (WIDTH,)),
        (batch(2), batch(2)),
    ),
    "batched parts": lambda: (many_parts, [t for rows in (4, 4, 5, 6) for t in part(rows)]),
    "a piece and the whole": lambda: (
        lambda x, y, z: (torch.cat([x, y]) + z).sin(),
        (batch(1), batch(2), batch(3)),
    ),
    "pieces of removed copies": lambda: (
        lambda x, y: torch.cat([t.flatten().double().float() for t in (x, y)]).sin(),
        (batch(), batch()),
    ),
    "pieces padded with nothing": lambda: (
        lambda x, y: torch.cat([F.pad(t.flatten(), (0, 0)) for t in (x, y)]).sin(),
        (batch(), batch()),
    ),
    "a residual": lambda: (
        lambda x, y: F.layer_norm(x, (WIDTH,)) + y,
        (batch(2), batch(2)),
    ),
}


def accumulated(fn, arguments):
    """Each `.grad` after three steps, and the gradient that was passed in."""
    arguments = [a.detach().clone().requires_grad_(a.requires_grad) for a in arguments]
    incoming = None
    for _ in range(3):
        result = fn(*arguments)
        if incoming is None:
            incoming = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
        result.backward(incoming)
    return [a.grad for a in arguments], incoming


@pytest.mark.parametrize("name", CASES)
def test_accumulated_gradients_are_eagers(name):
    fn, arguments = CASES[name]()
    ours, eager = (accumulated(f, arguments) for f in (compile_for_real(fn), fn))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_with_variable_sizes(name):
    check(*CASES[name](), dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_views_are_not_copied(dynamic):
    backend = check(*CASES["a norm of a sum"](), dynamic=dynamic)
    assert backend.calls("one_tensor")
    assert not backend.calls("clone")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_pieces_of_a_concatenation_are_not_copied(axis, dynamic):
    pieces = batch(2), batch(2), batch(2)
    backend = check(lambda *pieces: torch.cat(pieces, axis).sin(), pieces, dynamic=dynamic)
    assert not backend.calls("clone")


@pytest.mark.parametrize("fn", [lambda x, y: (x + y).sin(), torch.add], ids=["new", "passed on"])
def test_gradients_in_wrappers(fn):
    def accumulate(run):
        torch.manual_seed(0)
        x, y, incoming = (TwoTensor(batch().detach(), batch().detach()) for _ in range(3))
        for _ in range(3):
            run(x.requires_grad_(), y.requires_grad_()).backward(incoming)
        return [(t.a, t.b) for t in (x.grad, y.grad, incoming)]

    torch.testing.assert_close(accumulate(compile_for_real(fn)), accumulate(fn))


def test_a_conjugated_gradient():
    def fn(x):
        return x.conj() * 2

    x, incoming = (torch.randn(6, 8, dtype=torch.complex64, requires_grad=True) for _ in range(2))
    ours, eager = (torch.autograd.grad(f(x), x, incoming) for f in (compile_for_real(fn), fn))
    torch.testing.assert_close(ours, eager)


def test_a_jagged_tensor_keeps_its_offsets():
    def gradient(run):
        x = torch.nested.nested_tensor_from_jagged(values, values.new_tensor([0, 4, 6]).long())
        return torch.autograd.grad(run(x).values().sum(), values)

    def fn(x):
        return x.sin()

    values = batch()
    torch.testing.assert_close(gradient(compile_for_real(fn)), gradient(fn))


@torch.library.custom_op("tests::nested", mutates_args=())
def nested(x: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    return [x + 1, x + 2], x + 3


nested.register_fake(lambda x: ([torch.empty_like(x), torch.empty_like(x)], torch.empty_like(x)))


class Nesting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, grad):
        return tuple(nested(grad)[0])


def test_gradients_from_a_list_among_results():
    assert not check(lambda x, y: Nesting.apply(x, y), (batch(), batch())).calls("clone")
