import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, EDGES, WIDTH, assert_same, check, compile_for_real, rand, weight

from meshfuse.passes import profit

pytestmark = pytest.mark.usefixtures("separate_layers")


def half():
    return torch.autocast(DEVICE, torch.half, cache_enabled=False)


def chain(x, *weights):
    for w in weights:
        x = x + F.linear(x, w).tanh()
    return x


def layers(count=9):
    return rand(EDGES, WIDTH), *(weight(WIDTH, WIDTH) for _ in range(count))


def merged(fn, arguments, **settings):
    backend = check(fn, arguments, {}, context=half, eps=1e-3, **settings)
    return [len(call.args[0]) for call in backend.calls("cast_each")]


def test_weights_and_their_gradients_take_one_launch_each():
    assert merged(chain, layers()) == [9, 9]


def test_a_few_are_left():
    assert merged(chain, layers(profit.CASTS_MIN_COUNT - 1)) == []


def test_a_launch_holds_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(profit, "CASTS_MAX_ELEMENTS_TOGETHER", 8 * WIDTH**2)
    assert merged(chain, layers(17)) == [8] * 4


def test_a_weight_that_is_written_or_strided_is_left():
    def fn(x, first, *weights):
        out = chain(x, first, *weights)
        first.mul_(2)
        return out

    x, *weights = (tensor.detach() for tensor in layers(10))
    assert merged(fn, (x, *weights[:-1], weights[-1].T)) == [8]


def test_casts_that_inductor_fuses_are_left():
    def fn(x, *weights):
        return x[0] * sum(w.half() for w in weights)

    assert merged(fn, [tensor.detach() for tensor in layers()]) == []


def test_through_inductor():
    assert_same(chain, layers(), compile_for_real, context=half, eps=1e-3)
