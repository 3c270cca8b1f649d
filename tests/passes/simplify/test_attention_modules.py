from functools import partial

import pytest
import torch
from support import DEVICE, Traced, check, evaluate, rand
from torch import nn

NODES, WIDTH = 20, 16


class Called(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module.to(DEVICE), call
        for vector in (each for each in module.parameters() if each.ndim == 1):
            nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, *arguments):
        return self.call(self.module, *arguments)


def hidden(*leading, keys=NODES):
    """True where a query does not see a key. Each sees the first, and some of the next five."""
    mask = torch.rand(*leading, NODES, keys, device=DEVICE) < 0.5
    mask[..., 0], mask[..., 6:] = False, True
    return mask


def attention(settings=None, **keywords):
    module = nn.MultiheadAttention(WIDTH, 2, **settings or {})
    return Called(module, lambda own, x, mask: own(x, x, x, attn_mask=mask, **keywords)[0])


def encoder(layers=2, **settings):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True, **settings)
    stack = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return Called(stack, lambda own, x, mask: own(x, mask, is_causal=False))


@pytest.mark.parametrize(
    ("settings", "need_weights", "rows", "masks"),
    [
        ({}, True, (NODES, 2), ()),
        ({"batch_first": True, "bias": False}, False, (2, NODES), (4,)),
        ({}, False, (NODES,), (2,)),
    ],
)
def test_multihead_attention(settings, need_weights, rows, masks):
    module = attention(settings, need_weights=need_weights)
    assert check(module, [rand(*rows, WIDTH), hidden(*masks)]).calls("attention_backward")


def test_other_keys_and_values_under_autocast():
    module = nn.MultiheadAttention(WIDTH, 2, kdim=8, vdim=24)
    called = Called(module, lambda own, q, k, v, mask: own(q, k, v, attn_mask=mask)[0])
    given = rand(NODES, 1, WIDTH), rand(30, 1, 8), rand(30, 1, 24), hidden(keys=30)
    backend = check(called, given, context=partial(torch.autocast, DEVICE, torch.float16))
    assert backend.calls("attention_backward")


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (attention, (NODES,)),
        (partial(attention, need_weights=False), (NODES,)),
        (lambda: encoder(1).eval(), (1, NODES)),
    ],
)
def test_a_query_that_sees_nothing(make, rows):
    module, given = make(), [rand(*rows, WIDTH), hidden()]
    given[1][9] = True
    run = partial(evaluate, module, given, context=torch.no_grad)
    ours = run(lambda fn: torch.compile(fn, backend=Traced()))
    torch.testing.assert_close(ours, run(), equal_nan=True)


def test_an_encoder_in_training_has_one_plan_for_its_layers():
    backend = check(encoder(), [rand(1, NODES, WIDTH), hidden()])
    assert backend.applied["attention"] == 2
    assert len(backend.calls("list_mask")) == len(backend.calls("list_transposed")) == 1


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
def test_an_encoder_in_inference(settings):
    mask = hidden() * -0.5 if settings else hidden()  # here any number but zero hides its key
    backend = check(
        encoder(**settings).eval(), [rand(2, NODES, WIDTH), mask], context=torch.no_grad
    )
    assert backend.applied["attention"] == 2
    [plan] = backend.calls("list_mask")
    assert plan.args[0].meta["val"].shape[:2] == (1, 1)  # for the whole batch and all heads


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(attention, {"dropout": 0.5}), "dropout"),
        (partial(attention, {"add_zero_attn": True}), "keys of its own"),
        (lambda: attention(key_padding_mask=hidden()[0]), "padding mask"),
        (
            lambda: Called(attention().module, lambda own, x, mask: own(x, x, x, attn_mask=mask)),
            "read elsewhere",
        ),
        (attention, "too small"),
    ],
)
def test_near_misses(make, reason):
    torch.compile(make(), backend=(backend := Traced({})))(rand(NODES, WIDTH), hidden())
    assert not backend.applied
    assert reason in backend.reasons("attention")
