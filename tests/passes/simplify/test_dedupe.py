import pytest
import torch
import torch.nn.functional as F
from support import Traced, check, rand


def test_repeats_merge_through_chains():
    def fn(x, edge_index):
        return x[edge_index[0]].sin() * x[edge_index[0]].sin()

    edge_index = torch.randint(8, (2, 20), device=rand(1).device)
    assert check(fn, (rand(8, 4, grad=False), edge_index)).applied == {"dedupe": 3}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.long() + 1) / 2 * (x.long() + 1.0),
        lambda x: (1 / (x * 0.0)).sign() - (1 / (x * -0.0)).sign(),
        lambda x: x[[0, 1]] + x[0, 1],
        lambda x: x[1:3] * x[1:4:2],
        lambda x: x.sum(0) * x.sum(dim=1),
    ],
)
def test_arguments_that_only_look_equal(fn):
    check(fn, (rand(4, 4, grad=False),))


def _write_directly(x):
    x.add_(1)


def _write_through_a_view(x):
    x.view(-1)[::2].mul_(3)


def _assign(x):
    x[0] = 5.0


def _write_with_out(x):
    torch.exp(x, out=x)


def _write_by_flag(x):
    F.relu(x, True)


def _write_running_statistics(x):
    F.batch_norm(x.cos(), x[0], x[1], training=True)


def _write_with_foreach(x):
    torch._foreach_add_([x], 1.0)


@pytest.mark.parametrize("intermediate", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        _write_directly,
        _write_through_a_view,
        _assign,
        _write_with_out,
        _write_by_flag,
        _write_running_statistics,
        _write_with_foreach,
    ],
)
def test_a_write_in_between_is_seen(write, intermediate):
    def fn(x):
        x = x * 2 if intermediate else x
        before = x.sin()
        write(x)
        return before - x.sin()

    backend = Traced()
    x = rand(4, 4, grad=False)
    torch.compile(fn, backend=backend, fullgraph=True)(x.clone())
    assert "dedupe" not in backend.applied
    assert intermediate or "may be written in between" in backend.reasons("dedupe")
    torch.testing.assert_close(backend.rewritten[0](x.clone())[0], fn(x.clone()))


def test_two_inputs_may_be_the_same_memory():
    def fn(x, y):
        before = x.sin()
        y.add_(1)
        return before - x.sin()

    assert "may be written" in check(fn, [rand(4, grad=False) for _ in "xy"]).reasons("dedupe")


def test_a_result_that_is_written_later_stays_its_own():
    def fn(x):
        a, b = x.sin(), x.sin()
        return a.mul_(2) + b

    assert not check(fn, (rand(4),)).applied


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        lambda x: F.dropout(x, 0.5),
        lambda x: torch.bernoulli(x / 2),
        lambda x: F.dropout1d(x, 0.5),
        lambda x: torch.empty_like(x).uniform_(),
        lambda x: F.gumbel_softmax(x),
    ],
)
def test_equal_random_draws_stay_two(draw):
    backend = Traced()
    difference = torch.compile(lambda x: draw(x) - draw(x), backend=backend)(torch.ones(64, 8))
    assert difference.abs().max() > 0


def test_results_that_the_caller_can_edit_stay_apart():
    backend, x = Traced(), rand(4, grad=False)
    a, b, c, d = torch.compile(lambda x: (x.sin(), x.sin(), x.sin()[1:], x * 1), backend=backend)(x)
    original = x.clone()
    a.zero_(), d.zero_()
    assert torch.equal(b, original.sin())
    assert torch.equal(c, original.sin()[1:])
    assert torch.equal(x, original)
    assert "the caller gets" in backend.reasons("dedupe")


def test_modes_keep_results_apart_and_end():
    def fn(x, w):
        a = x @ w
        with torch.no_grad():
            b = x @ w
        with torch.autocast(x.device.type, torch.float16):
            c = x @ w
        return a * b + c + x @ w

    assert check(fn, (rand(4, 4), rand(4, 4)), eps=1e-3).applied["dedupe"] == 1


def test_an_unused_write_survives():
    def fn(total, x):
        total.add_(x)
        total.view(-1).scatter_add_(0, torch.zeros(4, dtype=torch.long, device=x.device), x)
        return x.sin()

    check(fn, [rand(4, grad=False) for _ in range(2)])


def test_a_slice_of_a_symbolic_shape_switches_no_mode():
    def fn(x):
        first = x.sin()
        return first + x.sin() * x.shape[:-1].numel()

    assert check(fn, (rand(3, 4, 5),), dynamic=True).applied == {"dedupe": 1}


def test_a_long_chain_of_writes_behind_a_repeat():
    def fn(x):
        total = x.sin().clone()
        for _ in range(600):
            total += 1
        return total + x.sin()

    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(fn, backend=(backend := Traced()))(x), fn(x))
    assert backend.applied == {"dedupe": 1}
