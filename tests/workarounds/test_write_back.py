"""In-place time steps. Stock `torch.compile` gets most of `STEPS` wrong, without an error."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    Traced,
    assert_same,
    check,
    compile_for_real,
    grammars,  # noqa: F401  (registers `advance`)
    index,
    rand,
)

ROWS = 6


def scatter_then_other_rows(u, v, i):
    u.index_add_(0, i, v)
    u.add_(u.flip(0))
    return u


def reset_an_accumulator(u, v, i):
    total = u.index_add(0, i, v)
    u.zero_()
    return total


def return_a_snapshot(u, v, i):
    new = u.index_add(0, i, v)
    u.copy_(new)
    return new


def keep_the_previous_state(u, v, i):
    u[:, :] = v[:, :]
    v.add_(1)
    return u + v


def add_a_cleared_state(u, v, i):
    total = u.zero_() * 2 + v
    v.add_(1)
    return total


def swap(u, v, i):
    old = u.clone()
    u.copy_(v)
    v.copy_(old)
    return u - v


def write_beside_a_clone(u, v, i):
    torch.ops.grammars.advance(u, u.clone())
    own = v * 2
    torch.ops.grammars.advance(own, own.clone())
    return own


def scatter_a_clone(u, v, i):
    own = v * 2
    return u.index_add_(0, i, u.clone()) + own.index_add_(0, i, own.clone())


def write_beside_itself(u, v, i):
    """Right under stock too: the operator is meant to see its own writes."""
    torch.ops.grammars.advance(u, u)
    return u * 2


STEPS = [
    scatter_then_other_rows,
    reset_an_accumulator,
    return_a_snapshot,
    keep_the_previous_state,
    add_a_cleared_state,
    swap,
    write_beside_a_clone,
    scatter_a_clone,
    write_beside_itself,
]


def states():
    return rand(ROWS, 8, grad=False), rand(ROWS, 8, grad=False), index(ROWS, ROWS)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"dynamic": True}, id="dynamic"),
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
)
def test_three_steps_and_their_results(settings):
    def step_all(given):
        return [step(*own) for step, own in zip(STEPS, given, strict=True)]

    def run(step):
        torch.manual_seed(0)
        given = [states() for _ in STEPS]
        keep = (lambda results: [*map(torch.clone, results)]) if "mode" in settings else list
        history = [keep(step(given)) for _ in range(3)]
        return {step.__name__: own for step, *own in zip(STEPS, given, *history, strict=True)}

    compiled = torch.compile(step_all, backend="meshfuse", fullgraph=True, **settings)
    torch.testing.assert_close(run(compiled), run(step_all))


def test_a_step_beside_a_gradient():
    def step(x, state, i):
        total = state.index_add(0, i, x).tanh()
        state.zero_()
        return total

    assert_same(step, (rand(ROWS, 8), *states()[1:]), compile_for_real)


def attend(q, cache):
    return F.scaled_dot_product_attention(q[None], cache[None], cache[None])[0]


def by_position(cache, key, at):
    cache.index_copy_(1, at, key)
    return attend(key, cache), cache[:, :2]


def by_slice(cache, key, at):
    cache[:, 3:4] = key
    return attend(key, cache)


def by_layer(cache, key, at):
    key = key[0]
    for layer in range(2):
        cache[layer, at] = key
        key = attend(key, cache[layer])
    return key


def by_a_counter(cache, key, at):
    cache[:, at + torch.arange(1, device=DEVICE)] = key
    at.add_(1)
    return attend(key, cache)


@pytest.mark.parametrize("decode", [by_position, by_slice, by_layer, by_a_counter])
def test_a_cache_is_not_copied(decode):
    arguments = rand(2, 50, 8, grad=False), rand(2, 1, 8, grad=False), index(40, 1)
    backend = check(decode, arguments, {})
    assert backend.calls("copy_")
    assert not backend.calls("write_back_")
    copies = backend.calls("opaque_copy") + backend.calls("strided_copy")
    assert [copy.meta["val"].numel() for copy in copies] == [8] * (decode is by_layer)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_writes_in_place(foreach):
    weights = [rand(4, 8), rand(8)]
    for each in weights:
        each.grad = torch.randn_like(each)
    optimiser = torch.optim.AdamW(weights, foreach=foreach)
    optimiser.step()
    torch.compile(optimiser.step, backend=(backend := Traced({})))()
    assert backend.calls("copy_")
    assert not backend.calls("write_back_")


def test_a_loop_that_is_fused_with_one_scatter_still_follows_another():
    """On a CPU, Inductor computes the last sum in the loop of `w`'s scatter, ahead of `u`'s."""

    def step(u, v, w, x, i, order):
        u.index_add_(0, order, u.clone())
        w.add_(v).scatter_add_(0, i[:, None].expand_as(v), v)
        x.add_(w.flip(0))
        u.add_(v)

    given = *(rand(5, 8, grad=False) for _ in range(4)), index(5, 5), index(5, 5)
    ours, eager = ([*map(torch.clone, given)] for _ in range(2))
    compile_for_real(step)(*ours)
    step(*eager)
    torch.testing.assert_close(ours, eager)
